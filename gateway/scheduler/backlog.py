"""Joins the steps that a busy front has fallen behind on, so that it handles each job once."""

from collections.abc import Mapping

from gateway.scheduler.events import merge
from gateway.scheduler.job import Job
from shared.outputs import Output
from shared.wire import Step


def joined_outputs(steps: tuple[Step, ...], jobs: Mapping[int, Job]) -> list[tuple[Output, int]]:
    """Each output, with the number of steps that it stands for. A job's stay in their order."""
    if len(steps) == 1:
        return [(output, 1) for output in steps[0].outputs]
    runs: list[list[Output]] = []
    open_runs: dict[int, list[Output]] = {}  # by job
    for step in steps:
        for output in step.outputs:
            is_apart = (job := jobs.get(output.job)) and job.is_read_by_step
            if is_apart or output.failure or output.is_preempted or output.slow_grammar_seconds:
                open_runs.pop(output.job, None)
                runs.append([output])
            elif (run := open_runs.get(output.job)) and run[0].attempt == output.attempt:
                run.append(output)
            else:
                open_runs[output.job] = run = [output]
                runs.append(run)
    return [(merge(run), len(run)) for run in runs]
