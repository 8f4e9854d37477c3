"""How long objects live, and threads, signals, forks and exit."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import firt


def watched(device, *shape):
    """A list that alone holds a tensor, and a function that tells whether its memory is still held."""
    tensor = torch.ones(*shape, dtype=torch.bfloat16, device=device)
    storage = weakref.ref(tensor.untyped_storage())
    return [tensor], lambda: storage() is not None


@pytest.mark.parametrize(
    "body",
    [
        "return fi.attention(t, t, t)",
        "return fi.plan(t, t, t)",
        "local view = t:narrow(1, 1, 1) for _ = 1, 3 do collectgarbage 'step' end return view:clone()",
        "error 'failed'",
    ],
)
def test_an_input_is_let_go_when_the_call_ends(lua, device, body):
    function = lua(f"return function(t) {body} end")
    held, is_alive = watched(device, 2, 1, 64)
    assert is_alive()
    try:
        result = function(held.pop())
    except firt.Error as error:
        result = str(error)
    assert not is_alive() and result is not None


def test_an_op_lets_go_of_its_inputs_and_results(device):
    held, is_alive = watched(device, 2, 1, 64)
    out = weakref.ref(firt.attention(held[0], held[0], held.pop())[0])
    assert not is_alive() and out() is None


def test_calls_in_turn_see_their_own_tensors(device):
    wide = torch.randn(6, 16, device=device)
    for x in (wide, wide[1:], wide[:, 8:], wide.T, wide[:0], wide.half(), wide[:1].expand(6, 16), wide.cpu(), wide):
        torch.testing.assert_close(firt.softmax(x), x.softmax(-1))
    with pytest.raises(firt.Error, match="overlaps itself"):
        firt.softmax(wide.clone(), out=wide[:1].expand(6, 16))
    many = {f"t{i}": wide[i % 6] for i in range(40)}
    with pytest.raises(firt.Error, match="at most"):
        firt.map("t0", many)
    assert firt.logsumexp(wide[0]).shape == ()


def test_runs_in_turn_see_their_own_tensors(device):
    def random(*shape):
        return torch.randn(shape, device=device).bfloat16()

    tables = {"kv_indptr": [0, 100, 300]}
    layers = [(random(2, 8, 64), random(300, 2, 64), random(300, 2, 64)) for _ in range(3)]
    plan = firt.plan(*layers[0], **tables)
    results = [(random(2, 8, 64), random(2, 8).float()) for _ in layers] + [(None, random(2, 8).float())] * 2
    for layer, (out, lse) in zip(layers * 2, [*results, results[0]], strict=True):
        given = plan.run(*layer, out=out, lse=lse)
        assert given[1] is lse and (out is None or given[0] is out)
        torch.testing.assert_close(given, firt.attention(*layer, **tables))


def test_a_script_keeps_what_it_stores(lua, device):
    store = lua("local kept return { put = function(t) kept = t end, sum = function() return kept:sum():item() end }")
    held, is_alive = watched(device, 8)
    store.put(held[0])
    held.pop().data = torch.zeros(1, dtype=torch.bfloat16, device=device)
    assert is_alive() and store.sum() == 8
    store.put(None)
    gc.collect()
    assert not is_alive()


@pytest.mark.parametrize("move", [lambda t: t.resize_(1 << 21), lambda t: t.untyped_storage().resize_(0)])
def test_a_kept_tensor_whose_memory_moves_is_withdrawn(lua, device, move):
    (q,), _ = watched(device, 2, 1, 64)
    whole = torch.zeros(1 << 20, device=device)
    plan, read = firt.plan(q, q, q, sinks=whole[:1]), lua("local t = ... return function() return t:clone() end", whole)
    assert plan.run(q, q, q)[0].any() and not read().any()
    move(whole)
    for use in (lambda: plan.run(q, q, q), read):
        with pytest.raises(firt.Error, match="withdrawn"):
            use()


def test_a_dropped_plan_lets_go_at_once(device):
    (q,), _ = watched(device, 2, 1, 64)
    held, is_alive = watched(device, 2, 1, 64)
    plan = firt.plan(q, q, q, q_rope=q, k_rope=held.pop(), scale=1)
    assert is_alive()
    del plan
    assert not is_alive()


def test_calls_leak_nothing(lua):
    heap = lua("return function() return collectgarbage 'count' end")
    x = torch.ones(2, 1, 64)

    def work(rounds):
        for _ in range(rounds):
            firt.plan(x, x, x).run(x, x, x, scale=0.5)
            firt.range("name", lambda t: t, x)
            with pytest.raises(firt.Error):
                firt.attention(x, x, x, casual=[x])
        gc.collect()
        return sys.getallocatedblocks(), heap(), sys.getrefcount(x), firt.bytes_in_use()

    before, after = work(20), work(300)
    assert after[0] < before[0] + 100 and after[1] < before[1] + 16 and after[2:] == before[2:]


def test_a_long_script_frees_its_temporaries(lua):
    most = lua("""local most, alive = 0, setmetatable({}, { __mode = "k" })
        for _ = 1, 100 do
          alive[fi.empty({ 64 << 20 }, "u8", { device = "cpu" })] = true
          local count = 0
          for _ in pairs(alive) do count = count + 1 end
          most = math.max(most, count)
        end
        return most""")
    assert most < 25  # of 100; a key stays until the collection after the one that frees it


def test_threads_get_their_own_results(device):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            q = torch.full((2, 1, 64), seed, dtype=torch.bfloat16, device=device)
            runs = [shared.run if i % 2 else firt.plan(q, q, q).run for i in range(40)]
            return torch.stack([run(q, q, q)[0] for run in runs]).unique().tolist()

    shared = firt.plan(*[torch.zeros(2, 1, 64, dtype=torch.bfloat16, device=device)] * 3)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[seed] for seed in range(8)]


def test_a_thread_that_calls_in_a_loop_lets_others_in():
    stream, slept = firt.stream(device="cpu"), []
    thread = threading.Thread(target=lambda: slept.extend(stream.sleep(10) for _ in range(50)))
    thread.start()
    time.sleep(0.02)
    firt.now()
    assert len(slept) < 40
    thread.join()


def test_python_runs_while_a_call_waits():
    thread = threading.Thread(target=firt.stream(device="cpu").sleep, args=(500,))
    start = time.monotonic()
    thread.start()
    time.sleep(0.05)
    assert time.monotonic() - start < 0.4 and thread.is_alive()
    thread.join()


@pytest.mark.parametrize(
    "loop", ["spin()", "while true do pcall(spin) end", "coroutine.wrap(spin)()", "fi.range('name', spin)"]
)
def test_ctrl_c_stops_a_script(lua, loop):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    with pytest.raises(KeyboardInterrupt):
        timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
        lua(f"local function spin() while true do end end (...)() {loop}", timer.start)
    assert lua("for _ = 1, 1e4 do end return 1") == 1


def test_a_fork_and_the_exit_wait_for_a_call_on_another_thread(python):
    output = python("""
        import os, threading, torch, firt
        x = torch.ones(2, 1, 64)
        plan = firt.plan(x, x, x)
        def run_for_ever():
            while True:
                plan.run(x, x, x)
        for _ in range(2):
            threading.Thread(target=run_for_ever, daemon=True).start()
        for _ in range(5):
            child = os.fork()
            if child == 0:
                os._exit(int(plan.run(x, x, x)[0][0, 0, 0]))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="")
        if torch.cuda.device_count():
            child = os.fork()
            if child == 0:
                os._exit(int(firt.full([1], 7).item()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)
    assert output == "11111"
