import pytest

from cudarun import RequestError

bodies = pytest.importorskip("cudarun.openai_api.bodies")


def test_a_fault_that_pydantic_finds_itself_names_its_field():
    class WithNumbers(bodies.Body):
        numbers: list[int]

    with pytest.raises(RequestError, match=r"the field 'numbers\.1' is not valid: .*integer") as caught:
        WithNumbers.read(b'{"numbers": [1, "a"]}', "fake")
    assert (caught.value.status, caught.value.param) == (400, "numbers.1")
