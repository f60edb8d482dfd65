"""A custom tool with a grammar, of the kind with which coding agents edit files."""

PATCH_GRAMMAR = r"""
start: "BEGIN" LF change+ "END"
change: "FILE " path LF line+
path: /[a-z.]+/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
PATCH = 'BEGIN\nFILE a.py\n+print("a\\b")\n-pass\nEND'


def custom_tool(definition=PATCH_GRAMMAR, syntax="lark"):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "patch", "format": form}}
