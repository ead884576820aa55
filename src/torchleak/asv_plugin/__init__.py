"""Makes stock asv treat PyTorch's releases as its history, and torchleak's records as the truth."""


def setup() -> None:
    """asv calls this on loading the plugin. It finds subclasses by their having been imported."""
    from torchleak.asv_plugin import environment, hooks, publisher  # noqa: F401

    hooks.install_hooks()
