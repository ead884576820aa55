import subprocess

import pytest

from torchleak.environments.standins import find_compiler

GROWS = r"""
/* grows KIB_A_ROUND ROUNDS_THAT_GROW [FILE_TO_MAP]: runs until there is a file named "end". */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void tell(int number) { write(1, "signal\n", 7); }

int main(int count, char **words)
{
    size_t size = atol(words[1]) << 10, rounds = atol(words[2]);
    for (int number = 1; number < 32; number++)
        signal(number, tell);
    volatile char *file = count < 4 ? NULL
        : mmap(NULL, size * rounds, PROT_READ, MAP_PRIVATE, open(words[3], O_RDONLY), 0);
    printf("%d\n", getpid());
    fflush(stdout);
    for (size_t round = 0; access("end", F_OK) != 0; round++, usleep(20000)) {
        volatile char *block = round >= rounds ? NULL : file ? file + round * size : malloc(size);
        for (size_t at = 0; block && at < size; at += 4096)
            if (file) block[at]; else block[at] = 1;
    }
    return 0;
}
"""


@pytest.fixture(scope="session")
def grows(tmp_path_factory):
    """A program with no Python in it."""
    if (compiler := find_compiler()) is None:
        pytest.skip("needs a C compiler")
    program = tmp_path_factory.mktemp("native") / "grows"
    words = [compiler, "-w", "-x", "c", "-", "-o", program]
    subprocess.run(words, input=GROWS, text=True, check=True)
    return str(program)
