"""The vLLM plug-in. Nothing else imports vLLM, and this uses only the package's public names."""

from mxfp4_mm import __version__
from mxfp4_mm.vllm.logs import LOGGER
from mxfp4_mm.vllm.versions import check_version, explaining_moved_names


def install() -> None:
    """Put our configs in the place of vLLM's own. They hand it every layer that we do not take."""
    with explaining_moved_names():
        check_version()
        from vllm import envs
        from vllm.model_executor.layers.quantization import register_quantization_config

        from mxfp4_mm.vllm.configs import CONFIGS
        from mxfp4_mm.vllm.fusion import add_the_pass

        add_the_pass()
        # The key of vLLM's compile cache knows of no plug-in, but has each variable in this table.
        envs.environment_variables["VLLM_MXFP4_MM"] = lambda: __version__
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    LOGGER.info("mxfp4-mm %s is on, for these formats: %s", __version__, ", ".join(CONFIGS))
