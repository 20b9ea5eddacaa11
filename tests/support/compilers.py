"""The compilers and optimization levels of the random tests. Each compiler has its own bugs."""

from dataclasses import dataclass

from support import kernel_runner


@dataclass(frozen=True)
class Compiler:
    command: str
    optimization: str

    def __str__(self):
        return self.command + self.optimization

    def build_library(self, programs):
        return kernel_runner.Library(programs, flags=[self.optimization], compiler=self.command)


DEFAULT = Compiler("cc", "-O1")
CLANG = (Compiler("clang-19", "-O2"), Compiler("clang-19", "-O3"))
ALL = (DEFAULT, *CLANG)


def pair_with_compilers(first_seeds):
    """Each seed with DEFAULT, and with the two entries of CLANG in alternation."""
    return [
        (first_seed, compiler)
        for index, first_seed in enumerate(first_seeds)
        for compiler in (DEFAULT, CLANG[index % len(CLANG)])
    ]
