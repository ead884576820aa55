from sweep.tiny_project import project

__all__ = ["project"]
