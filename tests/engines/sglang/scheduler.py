"""The parts of SGLang's scheduler that hold the weights and change them."""

from types import SimpleNamespace

import torch

from kvtier.engines.sglang import KvtierStorage

REQUESTS = {
    name: type(name, (), {})
    for name in (
        "BeginWeightUpdateReqInput",
        "CheckWeightsReqInput",
        "ClearHiCacheReqInput",
        "ContinueGenerationReqInput",
        "EndWeightUpdateReqInput",
        "LoadLoRAAdapterReqInput",
        "PluginWeightUpdateReqInput",
        "ReleaseMemoryOccupationReqInput",
        "ResumeMemoryOccupationReqInput",
        "UpdateWeightFromDiskReqInput",
        "UpdateWeightVersionReqInput",
        "UpdateWeightsFromDistributedReqInput",
        "UpdateWeightsFromIPCReqInput",
        "UpdateWeightsFromTensorReqInput",
    )
}


class HfConfig(SimpleNamespace):
    def to_dict(self):
        return dict(vars(self))

    def get_text_config(self, decoder):
        return self


def adapter(tensor, alpha=8):
    return SimpleNamespace(
        layers=[SimpleNamespace(weights={"q_proj.lora_A": tensor})],
        embedding_layers={},
        added_tokens_embeddings={},
        config=SimpleNamespace(hf_config={"lora_alpha": alpha}, added_tokens_config=None),
    )


class Scheduler:
    def __init__(self, value=0.0, *, context=64, theta=1e4, adapters=None, **arguments):
        self.model = torch.nn.Module()
        self.model.weight = torch.nn.Parameter(torch.full((4,), value))
        self.model.register_buffer("cos_sin_cache", torch.ones(context), persistent=False)
        config = HfConfig(model_type="toy", num_hidden_layers=3, hidden_size=8)
        config.context_len, config.rope_theta = context, theta
        self.model_config = SimpleNamespace(hf_config=config, dtype="half", quantization=None)
        self.server_args = SimpleNamespace(quantization_param_path=None, **arguments)
        runner = SimpleNamespace(model=self.model, model_config=self.model_config)
        runner.token_to_kv_pool = SimpleNamespace(**arguments)
        runner.lora_manager = None if adapters is None else SimpleNamespace(loras=adapters)
        self.tp_worker = SimpleNamespace(
            model_runner=runner, weight_update_runners=lambda: [("target", runner)]
        )
        self.draft_worker = None
        self.forward_ct = 0
        self.shards = [self]
        """The schedulers of all ranks."""

    def attach(self, config):
        storage = KvtierStorage(config, {})
        if not hasattr(self, "_request_dispatcher"):
            self.init_request_dispatcher()
        return storage

    def init_request_dispatcher(self):
        self.tree_cache = SimpleNamespace(reset=lambda: None, cache_controller=None)
        self.weight_updater = SimpleNamespace(_session=None, offload_tags=set())
        handlers = dict.fromkeys(REQUESTS.values(), lambda work: work())
        self._request_dispatcher = SimpleNamespace(_mapping=handlers)

    def _maybe_namespace_elastic_radix_cache(self, request):
        pass

    def get_new_batch_prefill(self, running_batch):
        return SimpleNamespace(batch_to_run=running_batch)

    def weights(self):
        return [shard.model.weight.tolist() for shard in self.shards]

    def call(self, name, work=lambda: None):
        """A control request of this class, whose handler does `work`."""
        return self._request_dispatcher._mapping[REQUESTS[name]](work)

    def flush_cache(self, empty_cache=True):
        self.tree_cache.reset()
        return True

    def write(self, value):
        self.model.weight.data[-1] = value

    def update(self, value, name="UpdateWeightFromDiskReqInput", flush=True):
        self.call(name, lambda: (self.write(value), flush and self.flush_cache()))

    def begin(self):
        self.call("BeginWeightUpdateReqInput", lambda: self._set_session("open"))

    def end(self):
        self.call("EndWeightUpdateReqInput", lambda: self._set_session(None))

    def extra_key(self, lora_id):
        request = SimpleNamespace(lora_id=lora_id, extra_key=lora_id and f"mine{lora_id}")
        self._maybe_namespace_elastic_radix_cache(request)
        return request.extra_key

    def _set_session(self, session):
        self.weight_updater._session = session
