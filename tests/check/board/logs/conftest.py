import pytest

from npu_sim.check.board.importer import import_log


@pytest.fixture
def imported(tmp_path):
    def read(text, model, **options):
        path = tmp_path / "board.log"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return import_log(path, model, **options)

    return read
