from site_world import shipped, torchleak

__all__ = ["shipped", "torchleak"]
