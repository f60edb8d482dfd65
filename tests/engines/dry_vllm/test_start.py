"""What the engine makes of its flags, and of a vLLM that has changed."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.scheduler import Scheduler

from engine_worker.engines.vllm.compat.arguments import engine_args
from engine_worker.engines.vllm.compat.token_budget import BudgetedScheduler
from engine_worker.engines.vllm.compat.v1_runner import patch_v1_runner
from gateway.config.engine_flags import is_switch
from gateway.config.options import options_of
from gateway.config.schema import ModelConfig, ServerConfig
from gateway.config.spelling import mistyped
from shared.errors import StartError
from shared.settings import EngineSettings
from tests.engines.dry_vllm.dry import Dry
from tests.support.tiny_model import write_tiny_gemma


def seed_of(folder, worker, *flags):
    return engine_args(EngineSettings(str(folder), flags=list(flags), worker=worker)).seed


def test_each_worker_has_its_own_seed(tmp_path):
    assert seed_of(tmp_path, 0) != seed_of(tmp_path, 0)
    given = [
        seed_of(tmp_path, worker, "--seed", seed) for worker, seed in ((0, "5"), (1, "5"), (0, "6"))
    ]
    assert (given[0], len(set(given))) == (5, 3)


def test_a_mistyped_flag_is_named(tmp_path):
    with pytest.raises(StartError, match="--max-modle-len"):
        seed_of(tmp_path, 0, "--max-modle-len", "5")


def test_the_front_takes_no_flag_of_vllm_for_a_slip_and_knows_which_take_a_value():
    own = {
        flag for option in options_of(ServerConfig, ModelConfig).values() for flag in option.flags
    }
    actions = EngineArgs.add_cli_args(FlexibleArgumentParser())._option_string_actions
    flags = {flag: a for flag, a in actions.items() if flag[:2] == "--" and flag not in own}
    assert [flag for flag in flags if mistyped(flag, own)] == []
    assert [flag for flag, action in flags.items() if is_switch(flag) and action.nargs != 0] == []


def test_a_patch_whose_target_is_gone_stops_the_start():
    with pytest.raises(StartError, match=r"has no `Scheduler\.max_num_scheduled_tokens`.*0\.32 to"):
        BudgetedScheduler(object.__new__(Scheduler))
    with pytest.raises(StartError, match="input_batch"):
        patch_v1_runner(type("Worker", (), {"model_runner": object()}))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    write_tiny_gemma(folder := tmp_path_factory.mktemp("gemma"))
    return folder


@pytest.mark.parametrize(
    "flags", [[], ["--language-model-only"], ["--limit-mm-per-prompt.image", "0"]], ids=str
)
def test_a_model_whose_images_are_turned_off_serves_text(gemma, flags):
    dry = Dry(gemma, *flags)
    assert ("images" in dry.engine.capabilities.options) == (not flags)
    ids = dry.prepared({"messages": [{"role": "user", "content": "Hi"}]}).prompt_ids
    assert "Hi" in dry.engine.tokenizer.decode_with_special(ids)
