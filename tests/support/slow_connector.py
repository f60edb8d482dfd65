"""A KV connector that holds nothing, and takes many steps to say so. Only workers import this."""

from collections import Counter

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

LOOKUP_STEPS = 10


class _Nothing(KVConnectorMetadata):
    pass


class SlowConnector(KVConnectorBase_V1):
    _lookups = Counter()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._lookups[request.request_id] += 1
        is_slow = request.cache_salt and self._lookups[request.request_id] <= LOOKUP_STEPS
        return (None if is_slow else 0), False

    def build_connector_meta(self, scheduler_output):
        return _Nothing()

    def _ignore(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
    update_state_after_alloc = _ignore
