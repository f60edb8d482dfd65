"""Short runs of the benchmarks for models that come and go."""

from bench.swaps import measure_churn, measure_turns


def test_turns_counts_each_models_answers():
    alone, *in_turns = measure_turns(seconds=4, load_seconds=0).rows
    assert (alone["Of one model's"], alone["Shares"]) == ("100%", "100%")
    assert [len(row["Shares"].split(",")) for row in in_turns] == [3, 3]


def test_churn_finds_the_same_descriptors_and_processes():
    for row in measure_churn(2).rows:
        assert row["Before"].partition("MiB")[2] == row["After"].partition("MiB")[2]
