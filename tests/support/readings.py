"""Reads a server's /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def samples(server, **options):
    response = server.http.get("/metrics", **options)
    assert response.status_code == 200, response.text
    return [s for family in text_string_to_metric_families(response.text) for s in family.samples]


def reading(server, name, **labels):
    """The sum over the other labels."""
    labels = {label.rstrip("_"): value for label, value in labels.items()}
    found = [s for s in samples(server) if s.name == name and labels.items() <= s.labels.items()]
    assert found, name
    return sum(sample.value for sample in found)


def load(server):
    """The sequences that run, and those that wait."""
    return tuple(reading(server, f"vllm:num_requests_{state}") for state in ("running", "waiting"))
