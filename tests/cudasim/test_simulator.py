"""The simulator's own tests: right programs give right answers, and planted faults are caught."""

import ctypes
import os
import subprocess
import sys

import cudasim
import cupy as cp
import cupyx
import ml_dtypes
import numpy as np
import pytest

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)
needs_ampere = pytest.mark.skipif(int(cp.cuda.Device().compute_capability) < 80, reason="needs sm_80")


def kernel(parameters, body, head="", **options):
    return cp.RawKernel(f'{head}\nextern "C" __global__ void k({parameters}) {{ {body} }}', "k", **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_elementwise_kernel_rounds_as_numpy_does(dtype):
    x = (rng.normal(size=1000) * 10.0 ** rng.integers(-7, 2, 1000)).astype(dtype)
    triple = cp.ElementwiseKernel("T x", "T y", "float v = x; y = v > 0 ? 3 * v : 0.f", "triple")
    expected = (3 * np.maximum(x.astype(np.float32), 0)).astype(dtype)
    np.testing.assert_array_equal(triple(cp.asarray(x)).get(), expected)


def test_shuffles_shared_memory_and_atomics_sum_a_vector():
    total = kernel(
        "const float* x, float* out",
        """
        __shared__ float part[8];
        float v = x[blockIdx.x * 256 + threadIdx.x];
        for (int step = 16; step; step /= 2) v += __shfl_down_sync(~0u, v, step);
        if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = v;
        __syncthreads();
        if (threadIdx.x < 8) atomicAdd(out, part[threadIdx.x]);""",
    )
    x, out = rng.integers(9, size=1024).astype("f"), cp.zeros(1, "f")
    total((4,), (256,), (cp.asarray(x), out))
    assert out.item() == x.sum()


@needs_ampere
def test_async_copy_ldmatrix_and_mma_multiply_tiles():
    product = kernel(
        "const __nv_bfloat16* a, const __nv_bfloat16* b, float* c",
        r"""
        __shared__ __align__(16) __nv_bfloat16 sa[16][16], sb[16][8];
        int t = threadIdx.x;
        __pipeline_memcpy_async(&sa[0][0] + 8 * t, a + 8 * t, 16);
        if (t < 16) __pipeline_memcpy_async(sb[t], b + 8 * t, 16);
        __pipeline_commit(); __pipeline_wait_prior(0); __syncwarp();
        unsigned A[4], B[2]; float d[4] = {};
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
            : "=r"(A[0]), "=r"(A[1]), "=r"(A[2]), "=r"(A[3])
            : "r"((unsigned)__cvta_generic_to_shared(&sa[t % 16][t / 16 * 8])));
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
            : "=r"(B[0]), "=r"(B[1]) : "r"((unsigned)__cvta_generic_to_shared(sb[t % 16])));
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(A[0]), "r"(A[1]), "r"(A[2]), "r"(A[3]), "r"(B[0]), "r"(B[1]));
        for (int i = 0; i < 4; i++) c[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];""",
        "#include <cuda_bf16.h>\n#include <cuda_pipeline.h>",
    )
    a, b, c = rng.integers(-4, 5, (16, 16)), rng.integers(-4, 5, (16, 8)), cp.empty((16, 8), "f")
    product(
        (1,), (32,), (cp.asarray(a.astype(ml_dtypes.bfloat16)), cp.asarray(b.astype(ml_dtypes.bfloat16)), c)
    )
    np.testing.assert_array_equal(c.get(), a @ b)


@needs_ampere
def test_tf32_mma_multiplies_tiles():
    product = kernel(
        "const unsigned* a, const unsigned* b, float* c",
        r"""
        int g = threadIdx.x / 4, t = threadIdx.x % 4; float d[4] = {};
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
            "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[g*8+t]), "r"(a[(g+8)*8+t]), "r"(a[g*8+t+4]), "r"(a[(g+8)*8+t+4]),
              "r"(b[t*8+g]), "r"(b[(t+4)*8+g]));
        for (int i = 0; i < 4; i++) c[(g + i / 2 * 8) * 8 + 2 * t + i % 2] = d[i];""",
    )
    a, b, c = rng.integers(-4, 5, (16, 8)), rng.integers(-4, 5, (8, 8)), cp.empty((16, 8), "f")
    product((1,), (32,), (cp.asarray(a, "f"), cp.asarray(b, "f"), c))
    np.testing.assert_array_equal(c.get(), a @ b)


def test_grid_sync_orders_blocks():
    rotate = kernel(
        "int* x",
        """
        auto grid = cooperative_groups::this_grid();
        for (int round = 0; round < 5; round++) {
            int next = x[(grid.thread_rank() + 64) % grid.size()];
            grid.sync(); x[grid.thread_rank()] = next; grid.sync();
        }""",
        "#include <cooperative_groups.h>",
        enable_cooperative_groups=True,
    )
    x = cp.arange(512, dtype="i")
    rotate((8,), (64,), (x,))
    np.testing.assert_array_equal(x.get(), np.roll(np.arange(512), -320))


@pytest.mark.parametrize(
    "body, expected",
    [
        ("x[t] = __syncthreads_and(t < 128) + 2 * __syncthreads_and(t > 0);", lambda t: 1),
        ("x[t] = __shfl_xor_sync(__activemask(), t, 1);", lambda t: t ^ 1),
        ("x[t] = __popc(__match_any_sync(~0u, t % 4)) + (clock64() < 0);", lambda t: 8),
        ("x[t] = __mul24(t, -3) + __sad(t, 5, 0) + __dp4a(t, 2, 1);", lambda t: abs(t - 5) - t + 1),
        (
            "__shared__ int any; if (!t) any = 0; __syncthreads();"
            "if (t % 3) any = 1; __syncthreads(); x[t] = any;",
            lambda t: 1,
        ),
        (
            "__shared__ int n; if (!t) n = 0; __syncthreads();"
            "for (int old = n, seen; (seen = atomicCAS(&n, old, old + 1)) != old;) old = seen;"
            "__syncthreads(); x[t] = n;",
            lambda t: 128,
        ),
        (
            "__shared__ cg::block_tile_memory<128> m;"
            "auto tile = cg::tiled_partition<64>(cg::this_thread_block(m));"
            "x[t] = cg::reduce(tile, t, cg::greater<int>());",
            lambda t: t | 63,
        ),
    ],
)
def test_intrinsics(body, expected):
    head = "#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>\n"
    head += "namespace cg = cooperative_groups;"
    kernel("int* x", f"int t = threadIdx.x; {body}", head * ("cg::" in body))(
        (1,), (128,), (x := cp.empty(128, "i"),)
    )
    assert x.tolist() == [expected(t) for t in range(128)]


def test_the_host_sets_a_constant_array():
    module = cp.RawModule(
        code="__constant__ int c[4]; "
        'extern "C" __global__ void k(int* x) { x[threadIdx.x] = c[threadIdx.x]; }'
    )
    cp.ndarray(4, "i", module.get_global("c")).set(np.arange(4, dtype="i"))
    module.get_function("k")((1,), (4,), (x := cp.empty(4, "i"),))
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, a: xp.nonzero(a > 0)[1],
        lambda xp, a: a.reshape(4, 10, 30) @ a.T,
        lambda xp, a: xp.asfortranarray(a),
        lambda xp, a: xp.lexsort(a),
    ],
)
def test_cupy_agrees_with_numpy(compute):
    a = rng.normal(size=(40, 30))
    np.testing.assert_allclose(compute(cp, cp.asarray(a)).get(), compute(np, a))


def test_a_sparse_matrix_gives_its_rows():
    dense = rng.integers(2, size=(9, 5)).astype("f")
    host = pytest.importorskip("scipy.sparse").csr_matrix(dense)
    matrix = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(host)
    np.testing.assert_array_equal(matrix.indptr.get(), host.indptr)
    np.testing.assert_array_equal(matrix[cp.array([3, 1])].get().toarray(), dense[[3, 1]])


@pytest.mark.parametrize(
    "message, body",
    [
        ("out-of-bounds write", "x[threadIdx.x + 1] = 1;"),
        (
            "misaligned read",
            "x[0] = ((float4*)(x + 1))->w + ((float4*)(x + 1))->x"
            " + ((float4*)(x + 1))->y + ((float4*)(x + 1))->z;",
        ),
        ("not device memory", "((float*)(size_t)(blockDim.x * 64))[threadIdx.x] = 1;"),
        (
            "shared memory race",
            "__shared__ float s[64]; s[threadIdx.x] = x[threadIdx.x]; x[threadIdx.x] = s[63 - threadIdx.x];",
        ),
        (
            "shared memory race",
            "__shared__ char s[64]; s[threadIdx.x] = threadIdx.x; x[threadIdx.x] = s[63 - threadIdx.x];",
        ),
        ("global memory race", "x[threadIdx.x % 8] += 1;"),
        (
            "global memory race",
            "float step = x[0]; if (threadIdx.x == 63) x[0] = step + 1; else x[threadIdx.x + 1] = step;",
        ),
        ("local array", "float a[8] = {}; a[threadIdx.x % 9] = 1; x[threadIdx.x] = a[threadIdx.x * 7 % 8];"),
        ("not device memory", "x[threadIdx.x] = table[threadIdx.x];"),
        ("shared memory write", "extern __shared__ float s[]; s[threadIdx.x] = 1;"),
        ("deadlock", "if (threadIdx.x == 3) __syncthreads(); else __syncwarp();"),
    ],
)
def test_kernel_faults_are_caught(message, body):
    with pytest.raises(cudasim.Fault, match=message):
        kernel("float* x", body, "__constant__ float table[4] = {1, 2};")((1,), (64,), (cp.zeros(64, "f"),))


@pytest.mark.parametrize(
    "arguments", [(), (1.0, 1), (np.float32(1), 1.0), (1, 1), (np.float32(1), np.int16(1))]
)
def test_arguments_that_do_not_fit_a_raw_kernel_are_caught(arguments):
    with pytest.raises(cudasim.Fault, match="argument"):
        kernel("float* x, float a, int n", "x[0] = a * n;")((1,), (1,), (cp.zeros(1, "f"), *arguments))


def test_local_memory_is_reported_and_may_be_large():
    large = kernel("float* x", "float a[100000]; a[(int)x[0]] = 5; __syncthreads(); x[0] = a[(int)x[1]];")
    large((1,), (1,), (x := cp.zeros(2, "f"),))
    assert (x[0].item(), large.local_size_bytes) == (5, 400000)


def test_launch_limits_are_enforced():
    with pytest.raises(cudasim.Fault, match="max_dynamic_shared_size_bytes"):
        kernel("float* x", "x[0] = 1;")((1,), (1,), (cp.zeros(1, "f"),), shared_mem=64 * 1024)
    hungry = kernel(
        "float* x",
        """
        float v[100];
        _Pragma("unroll") for (int i = 0; i < 100; i++) v[i] = x[i];
        for (int n = x[0]; n; n--) { _Pragma("unroll") for (int i = 0; i < 100; i++) v[i] *= v[99 - i]; }
        _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = v[i];""",
    )
    with pytest.raises(cudasim.Fault, match="OUT_OF_RESOURCES"):
        hungry((1,), (1024,), (cp.zeros(100, "f"),))


def test_unwritten_memory_reads_as_nan():
    cp.ones(10, "f")
    assert np.isnan(cp.empty(10, "f").get()).all()


def test_unordered_streams_are_caught_and_an_event_orders_them():
    stream, x = cp.cuda.Stream(non_blocking=True), cp.ones(8)
    with stream, pytest.raises(cudasim.Fault, match="nothing ordering"):
        x + 1
    y = cp.ones(8)
    stream.wait_event(cp.cuda.get_current_stream().record())
    with stream:
        assert (y + 1).sum().item() == 16


def test_a_sort_is_ordered_like_other_work_and_polling_an_event_orders_it():
    with cp.cuda.Stream(non_blocking=True) as stream:
        x, event = cp.ones(8), stream.record()
    with pytest.raises(cudasim.Fault, match="nothing ordering"):
        x.sort()
    while not event.done:
        pass
    x.sort()


def test_streams_may_use_interleaved_parts_of_an_array():
    x, first, second = cp.zeros((4, 10)), cp.cuda.Stream(), cp.cuda.Stream()
    with first:
        x[:, :5] += 1
    with second:
        x[:, 5:] += 1
        with pytest.raises(cudasim.Fault, match="nothing ordering"):
            x[:, 4:] += 1


def test_pinned_memory_belongs_to_a_copy_until_the_host_waits():
    stream, x, host = cp.cuda.Stream(), cp.ones(4), cupyx.zeros_pinned(4)
    x.get(stream, out=host, blocking=False)
    assert np.isnan(host).all()
    stream.synchronize()
    assert host.tolist() == [1] * 4
    x.set(host, stream)
    host[0] = 2
    with pytest.raises(cudasim.Fault, match="pinned buffer was rewritten"):
        stream.synchronize()


def capture(stream, work):
    cp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_a_graph_defers_its_work_and_freezes_scalars():
    stream, x, step = cp.cuda.Stream(), cp.zeros(4), [1.0]
    graph = capture(stream, lambda: cp.add(x, step[0], out=x))
    step[0] = 100.0
    with cudasim.count() as counted:
        graph.launch(stream), graph.launch(stream)
    assert x.get().tolist() == [2.0] * 4
    assert (counted["graph_launches"], counted["kernels"], counted["launches"]) == (2, 2, 0)


def test_a_graph_over_a_freed_temporary_is_caught():
    stream, x = cp.cuda.Stream(), cp.zeros(4)
    graph = capture(stream, lambda: cp.add(x, x * 2, out=x))
    with pytest.raises(cudasim.Fault, match="freed after it was captured"):
        graph.launch(stream)


def test_cublas_is_captured_only_through_a_handle_of_ones_own():
    stream, a, b, c = (
        cp.cuda.Stream(),
        cp.asarray(rng.normal(size=(5, 3)), "f"),
        cp.ones((3, 4), "f"),
        cp.empty((5, 4), "f"),
    )
    expected = (a @ b).get()
    with pytest.raises(NotImplementedError, match="during stream capture"):
        capture(stream, lambda: cp.matmul(a, b, out=c))
    library, handle = (
        ctypes.CDLL(f"libcublas.so.{cp.cuda.runtime.runtimeGetVersion() // 1000}"),
        ctypes.c_void_p(),
    )
    assert library.cublasCreate_v2(ctypes.byref(handle)) == 0
    assert library.cublasSetStream_v2(handle, ctypes.c_void_p(stream.ptr)) == 0
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
    pa, pb, pc = (ctypes.c_void_p(x.data.ptr) for x in (a, b, c))
    graph = capture(
        stream, lambda: library.cublasSgemm_v2(handle, 0, 0, 4, 5, 3, one, pb, 4, pa, 3, zero, pc, 4)
    )
    assert np.isnan(c.get()).all()
    graph.launch(stream)
    np.testing.assert_allclose(c.get(), expected, rtol=1e-6)
    assert library.cublasSgemm_v2(handle, 0, 0, 4, 5, 3, one, pb, 3, pa, 3, zero, pc, 4) != 0
    workspace = cp.empty(4096, "b")
    assert (
        library.cublasSetWorkspace_v2(handle, ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(4096)) == 0
    )
    del workspace
    assert library.cublasSgemm_v2(handle, 0, 0, 4, 5, 3, one, pb, 4, pa, 3, zero, pc, 4) != 0


def test_peak_bytes_is_the_most_that_arrays_held_inside_the_block():
    with cudasim.count() as earlier:
        cp.empty(2**24, "b")
    with cudasim.count() as idle:
        pass
    with cudasim.count() as busy:
        cp.empty(1000, "b"), cp.empty(10, "b")
    assert idle["peak_bytes"] <= earlier["peak_bytes"] - 2**24
    assert busy["peak_bytes"] - idle["peak_bytes"] == 1010


def test_a_forked_child_cannot_use_the_device():
    stream = cp.cuda.Stream()
    if not (child := os.fork()):
        try:
            stream.synchronize()
        except cp.cuda.runtime.CUDARuntimeError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_python_exits_quietly_when_arrays_outlive_the_simulator():
    program = "import cupy, cudasim; x = cupy.ones(3); cudasim.device.kept = lambda: x"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


def test_memory_runs_out():
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(2**40, "b")


RANK = """
import sys, cupy as cp
from cupy.cuda import nccl
rank, stream = int(sys.argv[1]), cp.cuda.Stream()
communicator, x = nccl.NcclCommunicator(2, bytes.fromhex(sys.argv[2]), rank), cp.full(3, rank + 1, "f")
with stream:
    stream.begin_capture()
    communicator.allReduce(x.data.ptr, x.data.ptr, 3, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    graph = stream.end_capture()
    graph.launch(), graph.launch()
    print(x.tolist())
"""


def test_nccl_sums_across_processes_inside_a_graph():
    from cupy.cuda import nccl

    identifier = nccl.get_unique_id().hex()
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, str(r), identifier], stdout=subprocess.PIPE, text=True)
        for r in (0, 1)
    ]
    assert [rank.communicate(timeout=60)[0].strip() for rank in ranks] == ["[6.0, 6.0, 6.0]"] * 2


@pytest.mark.parametrize(
    ("question", "status"),
    [
        ("ctypes.CDLL('libcuda.so.1').cuDriverGetVersion(ctypes.byref(ctypes.c_int()))", 0),
        ("cupy.cuda.runtime.driverGetVersion()", 1),
    ],
)
def test_only_the_runtime_s_version_call_spoils_a_fork(question, status):
    code = f"import ctypes, os, cupy\n{question}\n"
    code += "if os.fork(): os._exit(os.waitstatus_to_exitcode(os.wait()[1]))\ncupy.zeros(1)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == status
