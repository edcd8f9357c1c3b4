"""A model's bytes as C source, in the manner of each generator."""

import numpy as np


def listed(content, form="0x{:02x}", dtype="u1"):
    padded = content + bytes(-len(content) % np.dtype(dtype).itemsize)
    words = [form.format(value) for value in np.frombuffer(padded, dtype).tolist()]
    return ",\n".join("  " + ", ".join(words[at : at + 12]) for at in range(0, len(words), 12))


def xxd(content, name="model_tflite"):
    return f"unsigned char {name}[] = {{\n{listed(content)}\n}};\nunsigned int {name}_len = {len(content)};\n"


def kit(content):
    return (
        '#include "BufAttributes.hpp"\n// © {not code}\nnamespace arm {\nnamespace app {\n'
        "extern const float anchor1[] = {38, 77, 47.5f};\n"
        'static const char *labels[] = {"a}b", "http://c", "/*", "....TFL3 is the signature"};\n'
        "static const uint8_t mean[] = {8, 7, 18, 1};\n"
        f"static const uint8_t nn_model[] MODEL_TFLITE_ATTRIBUTE =\n{{{listed(content, '{:#x}')}}};\n"
        "const uint8_t * GetModelPointer()\n{\n    return nn_model;\n}\n} /* app */\n}\n"
    )


def escaped(content):
    spelled = [chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in content]
    lines = ("".join(spelled[at : at + 3]) for at in range(0, len(spelled), 3))
    return "const char model[] =\n" + "\n".join(f'  "{line}"' for line in lines) + ";\n"


def characters(content):
    words = (repr(chr(byte)) if 32 <= byte < 127 and byte != 39 else f"'\\x{byte:x}'" for byte in content)
    return f"const char model[] = {{{', '.join(words)}}};\n"


_TEXTS = {
    "xxd": xxd,
    "xxd_from_a_pipe": listed,
    "kit": kit,
    "edge_impulse": lambda content: (
        "#ifndef _EI_H_\n#define _EI_H_\nMODEL_SECTION(EI_MODEL_SECTION) ALIGN(16) const unsigned char "
        f"tflite_learn_5[] = {{\n{listed(content)},\n}};\n#endif // _EI_H_\n"
    ),
    "section": lambda content: (
        f'__attribute__((section("model"), aligned(16))) char m[{len(content)}U] = {{ /* 0 */\n'
        f"{listed(content, '(char){}', 'i1')}}};"
    ),
    "words": lambda content: f"static const uint32_t _K4[] = {{{listed(content, '0x{:08X}UL', '<u4')}}};",
    "long_words": lambda content: f"const uint64_t blob[] = {{{listed(content, '{}ull', '<u8')}}};",
    "std_array": lambda content: f"std::array<uint8_t, {len(content)}> m{{{{{listed(content, '0{:o}')}}}}};",
    "macro": lambda content: "#define MODEL { \\\n" + listed(content).replace("\n", " \\\n") + "}\n",
    "string": escaped,
    "characters": characters,
    "old_copies": lambda content: (
        f"/* {xxd(content[:40])} */\n#if 0\n#ifdef A\n#endif\n{xxd(content[:48])}#else\n{xxd(content)}"
        f"#endif\n#if 1\n{xxd(content, 'again')}#else\n{xxd(content[:56])}#endif\n"
    ),
}
STYLES = {name: lambda content, text=text: text(content).encode() for name, text in _TEXTS.items()} | {
    "powershell": lambda content: xxd(content).replace("\n", "\r\n").encode("utf-16"),
    "notepad": lambda content: listed(content).replace("\n", "\r\n").encode("utf-8-sig"),
    "code_page": lambda content: kit(content).encode("cp1252"),
}
