"""Chooses the replica for a job."""

from gateway.queue.job import Job
from gateway.queue.replica import Replica
from shared.rank import Rank

# A replica is overloaded when it runs more than this many times the jobs of the idlest, plus some.
OVERLOAD_RATIO = 2
OVERLOAD_SLACK = 4


def idlest(replicas: list[Replica], rank: Rank) -> Replica:
    if len(replicas) == 1:
        return replicas[0]
    return max(replicas, key=lambda replica: _idleness(replica, rank))


def nearest(replicas: list[Replica], job: Job) -> Replica:
    """Of those with room that are not overloaded, the one that has seen most of the prompt."""
    with_room = [replica for replica in replicas if replica.room(job.rank) > 0]
    ceiling = OVERLOAD_RATIO * min(len(r.running) for r in with_room) + OVERLOAD_SLACK
    marks = job.source.marks
    return max(
        (replica for replica in with_room if len(replica.running) <= ceiling),
        key=lambda replica: (replica.prefixes.longest(marks), _idleness(replica, job.rank)),
    )


def _idleness(replica: Replica, rank: Rank) -> tuple[bool, int, int, float]:
    spare = replica.slots - len(replica.running)
    has_room = replica.room(rank) > 0
    return has_room, spare, -len(replica.preparing), -replica.load.kv_usage
