"""Integer division and alignment that round up."""


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return amount + -amount % unit
