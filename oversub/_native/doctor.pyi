class HostLocations:
    empty: bool
    problem: str
    cure: str
    unreachable_nodes: list[int]
    room: int | None

def hook_problem() -> str: ...
def uses_parameter_info() -> bool: ...
def try_gpu() -> HostLocations: ...
