"""Names the program that a result is about."""


def program_of(compiler: str | None, vela_version: str | None) -> str:
    if compiler == "vela":
        return f"Vela {vela_version}'s program" if vela_version else "Vela's program"
    return "every layer on the host" if compiler == "cpu" else "npu-sim's own plan"
