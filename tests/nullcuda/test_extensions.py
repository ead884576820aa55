"""Another package's library gets the runtime's functions too, as bitsandbytes' needs."""

from dataclasses import replace

from torchleak.environments.standins import compile_library
from torchleak.nullcuda import launch_environment
from torchleak.nullcuda.extensions import extensions_in
from torchleak.support.units import GIB


def link(path, libraries):
    path.parent.mkdir(parents=True, exist_ok=True)
    for soname, name in libraries.items():
        compile_library(path.with_name(soname), f"int {name}(void) {{ return 7; }}", {}, [])
    source = "".join(f"int {n}(); int call_{n}() {{ return {n}(); }}" for n in libraries.values())
    compile_library(path, source, {}, [*(str(path.with_name(each)) for each in libraries)])


def test_an_extension_for_this_cuda_is_served(interpreter, run_python, tmp_path):
    ours, other = tmp_path / "package/ops/cuda12.so", tmp_path / "package/ops/cuda11.so"
    link(ours, {"libcudart.so.12": "cudaNew", "libcurl.so.4": "curl_version"})
    link(other, {"libcudart.so.11.0": "cudaOld"})
    (tmp_path / "package/script.so").write_text("INPUT(-lc)")
    assert list(extensions_in([tmp_path], 12010)) == [ours]

    extended = replace(interpreter, package_dirs=(tmp_path,))
    variables = launch_environment(extended, GIB, {"LD_LIBRARY_PATH": str(ours.parent)})
    code = (
        "import ctypes, sys; e = ctypes.CDLL(sys.argv[1]);"
        "print(e.call_cudaNew(), e.call_curl_version())"
    )
    assert run_python(code, ours, variables=variables) == "801 7"
