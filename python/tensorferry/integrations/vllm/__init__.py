"""vLLM's KV connector and weight transfer engines. vLLM calls `register` as a plug-in."""


def register() -> None:
    """Registers the classes by name, so a server that does not use them never imports them."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    KVConnectorFactory.register_connector(
        "TensorferryConnector", f"{__name__}.connector", "TensorferryConnector"
    )
    # The trainer's engine is registered by `weights`, which a trainer imports for its settings.
    WeightTransferEngineFactory.register_engine(
        "tensorferry", f"{__name__}.weight_engine", "TensorferryWeightEngine"
    )
