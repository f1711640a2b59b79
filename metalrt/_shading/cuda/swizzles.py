"""C++ has no `v.zx`, so it becomes `v.msl_read_zx()`, or before an assignment `v.msl_write_zx()`.

Types are not known here, so a struct with a member of such a name gets those methods too.
"""

import re

from metalrt._shading.cuda.tokens import Tokens

_NAME = "[xyzw]{2,4}"
# Not after a brace or a comma, where it designates an initialiser, nor before a call.
_ACCESS = re.compile(
    rf"([{{,]\s*)?(\.|->)(\s*)({_NAME})\b(?!\s*\()(\s*(?:[-+*/&|^]|<<|>>)?=(?!=))?"
)
_ACCESSORS = (
    "public: constexpr auto &msl_read_@() const { return @; } "
    "constexpr auto &msl_read_@() { return @; } constexpr auto &msl_write_@() { return @; } "
)


def _add_accessors(tokens: Tokens) -> set[str]:
    """Returns the names of bit-fields, to which no reference can be had."""
    bit_fields = set()
    scopes: list[set[str] | None] = [None]  # for each open bracket: a struct's members, or None
    opening = False
    for index, word in enumerate(tokens.words):
        members = scopes[-1]
        if word in ("{", "("):
            scopes.append(set() if opening and word == "{" else None)
        elif word in ("}", ")") and len(scopes) > 1:
            scopes.pop()
            if members and scopes[-1] is not None and _is_anonymous(tokens, index):
                scopes[-1].update(members)
            elif members:
                accessors = (_ACCESSORS.replace("@", name) for name in sorted(members))
                tokens.output[index] = "".join(accessors) + word
        elif members is not None and re.fullmatch(_NAME, word) and _ends_type(tokens[index - 1]):
            if tokens[index + 1] == ":":
                bit_fields.add(word)
            elif tokens[index + 1] in (";", ",", "[", "=", "{"):
                members.add(word)
        opening = word in ("struct", "class", "union") or (opening and word not in (";", "{", ">"))
    return bit_fields


def _ends_type(word: str) -> bool:
    return word.isidentifier() or word in (">", "*", "&", ",", "}")


def _is_anonymous(tokens: Tokens, closer: int) -> bool:
    """Whether a nested struct or union lends its members to the one around it."""
    opener = next(
        a for a in range(closer, 0, -1) if tokens[a] == "{" and tokens.closer(a) == closer
    )
    return tokens[opener - 1] in ("struct", "union") and tokens[closer + 1] == ";"


def rewrite_swizzles(code: str) -> tuple[str, str]:
    """The code, and what vectors.h takes as MSL_SWIZZLES. Lines stay where they are."""
    if not _ACCESS.search(code):
        return code, ""
    tokens = Tokens(code)
    bit_fields, used = _add_accessors(tokens), {}

    def rewrite(match: re.Match[str]) -> str:
        designator, access, gap, name, assignment = match.groups("")
        if designator or name in bit_fields:
            return match[0]
        used[name] = ", ".join(str("xyzw".index(axis)) for axis in name)
        return f"{access}{gap}msl_{'write' if assignment else 'read'}_{name}(){assignment}"

    code = _ACCESS.sub(rewrite, tokens.text())
    return code, " ".join(f"MSL_SWIZZLE({name}, {axes})" for name, axes in used.items())
