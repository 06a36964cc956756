import decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oversub.config.sizes import GIB, LARGEST_SIZE, MIB, Budget, format_size, parse_budget
from oversub.errors import SettingError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("12G", 12 * GIB),
        ("12g", 12 * GIB),
        ("12GiB", 12 * GIB),
        ("12Gi", 12 * GIB),
        (" 12 gib ", 12 * GIB),
        ("12\N{NO-BREAK SPACE}GiB", 12 * GIB),
        ("12GB", 12 * 10**9),
        ("12gb", 12 * 10**9),
        ("1.5G", 1536 * MIB),
        (".5T", 512 * GIB),
        ("0.1GB", 10**8),
        ("12e9", 12 * 10**9),
        ("12_000_000", 12 * 10**6),
        ("1048576", MIB),
        ("12B", 12),
        ("0", 0),
    ],
)
def test_sizes(text, size):
    assert parse_budget(text) == Budget(size=size)


def test_only_a_percentage_depends_on_the_limit():
    assert parse_budget("75%").of(8 * GIB) == 6 * GIB
    assert parse_budget("29 %").of(100) == 29
    assert parse_budget("12G").of(8 * GIB) == 12 * GIB


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("12", "did you mean 12G?"),
        ("8192", "did you mean 8192M?"),
        ("0.5", "did you mean 50% or 0.5G?"),
        ("-4G", "is negative"),
        ("12 gigs", "did you mean 12G?"),
        ("1,5G", "with a point"),
        ("101%", "100% or less"),
        ("1e999G", "largest size"),
        ("9" * 5000, "largest size"),
        ("", "not a size"),
        ("nan", "not a size"),
        ("12G\n\x1b[2J", r"'12G\n\x1b[2J' is not a size"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_refusals_name_the_fix(text, message):
    with pytest.raises(SettingError) as refusal:
        parse_budget(text)
    assert message in str(refusal.value)


@settings(derandomize=True, deadline=None)
@given(
    st.integers(0, LARGEST_SIZE).map(lambda size: Budget(size=size))
    | st.floats(0, 1).map(lambda fraction: Budget(fraction=fraction))
)
def test_a_budget_reads_back_from_its_text(budget):
    assert parse_budget(str(budget)) == budget


def test_format_size():
    sizes = [0, 1023, 512 * MIB, 1536 * MIB]
    assert [format_size(size) for size in sizes] == ["0 B", "1023 B", "512 MiB", "1.50 GiB"]


def test_the_programs_decimal_precision_changes_no_size():
    with decimal.localcontext(decimal.Context(prec=1)):
        assert parse_budget("12.5G").size == 25 << 29
        assert str(parse_budget("12.5%")) == "12.5%" and parse_budget("12.5%").of(1000) == 125
