import signal

import hypothesis
import pytest

from tests.support import force_small_partitions

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# A shell's background job ignores SIGINT, so the tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def small_parts():
    with force_small_partitions():
        yield
