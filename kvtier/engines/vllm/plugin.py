"""The entry point that vLLM calls in each of its processes, whether it uses kvtier or not."""


def register() -> None:
    """Lets `kv_connector` name the connector without its module."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "KvtierConnector", "kvtier.engines.vllm", "KvtierConnector"
    )
