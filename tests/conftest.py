import os

# Tests run in parallel already, and must be told so before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NPU_SIM_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"CI provides everything, so this test must not skip: {report.longrepr[2]}"
    return report
