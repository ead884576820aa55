import pytest

from torchleak.targets.load import load_target


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, name="my scrípt.py", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_target(str(path), **options)

    return save_and_load
