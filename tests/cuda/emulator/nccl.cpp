/* Stands in for nccl_library.c, and for NCCL behind it. Ranks may be threads or processes.
 *
 * A call runs when its stream gets to it: each rank posts what it is doing and what it sends, and takes what it
 * receives from the others' posts. Ranks whose calls differ end the process, where the real library would hang or
 * corrupt. */
#include "tests/cuda/emulator/runtime.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <utility>

extern "C" {
#include "common/util.h"
#include "kernels/cuda/nccl_library.h"
#include "kernels/ops.h"
}

namespace {

constexpr size_t MOST_SENT_BYTES = 16 * MIB, CONNECTION_BYTES = 3 * MIB;
constexpr nccl_result SUCCESS = 0, INVALID_ARGUMENT = 4;

enum call_kind { ALL_GATHER, ALL_REDUCE, SEND_RECV };
const char *const KIND_NAMES[] = {"an all-gather", "an all-reduce", "sends and receives"};

/* What must be the same on every rank. NCCL counts whether a call was captured, and in which graph. */
struct call {
    call_kind kind;
    size_t n_bytes;
    unsigned captured_as; /* Its number among the rank's captured calls, or 0. */
};

/* In memory that all ranks map. Pages that no call touches take none. */
struct meeting {
    std::atomic<int> n_arrived, ready;
    pthread_barrier_t barrier;
    call calls[OP_MAX_RANKS];
    alignas(4096) char sent[OP_MAX_RANKS][MOST_SENT_BYTES];
};

struct address {
    pid_t pid;
    int fd;
};

struct member {
    meeting *shared;
    int rank, n_ranks;
    cudaStream_t stream = nullptr;
    void *ring = nullptr, *pairs = nullptr; /* Device memory that the first call of each kind takes. */
    unsigned n_captured = 0;
    bool aborted = false;

    void meet() {
        emu::without_card([this] { pthread_barrier_wait(&shared->barrier); });
    }
};

} // namespace

/* Queued and captured calls share the member, so that an abort can count them. */
struct ncclComm {
    std::shared_ptr<member> self;
};

namespace {

nccl_result get_unique_id(nccl_id *id) {
    address at = {getpid(), memfd_create("emulated-nccl", MFD_CLOEXEC)};
    if (at.fd < 0 || ftruncate(at.fd, sizeof(meeting))) emu::fail("cannot make the ranks' shared memory");
    *id = {};
    memcpy(id->bytes, &at, sizeof at);
    return SUCCESS;
}

meeting *map_meeting(address at) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", at.pid, at.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    void *memory = mmap(nullptr, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) emu::fail("NCCL was given an id that no rank made");
    close(fd);
    return static_cast<meeting *>(memory);
}

nccl_result comm_init_rank(nccl_comm *comm, int n_ranks, nccl_id id, int rank) {
    if (rank < 0 || rank >= n_ranks || n_ranks > OP_MAX_RANKS) return INVALID_ARGUMENT;
    address at;
    memcpy(&at, id.bytes, sizeof at);
    meeting *shared = map_meeting(at);
    if (++shared->n_arrived == n_ranks) {
        pthread_barrierattr_t across;
        pthread_barrierattr_init(&across);
        pthread_barrierattr_setpshared(&across, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&shared->barrier, &across, n_ranks);
        shared->ready = true;
    }
    while (!shared->ready) usleep(1000);
    if (rank == 0) close(at.fd);
    *comm = new ncclComm{std::make_shared<member>(member{shared, rank, n_ranks})};
    return SUCCESS;
}

nccl_result comm_abort(nccl_comm comm) {
    member &m = *comm->self;
    m.aborted = true;
    if (m.stream) cudaStreamSynchronize(m.stream);
    if (comm->self.use_count() > 1) emu::fail("ncclCommAbort would wait for ever for a graph that holds its calls");
    cudaFree(m.ring);
    cudaFree(m.pairs);
    munmap(m.shared, sizeof(meeting));
    delete comm;
    return SUCCESS;
}

/* ---- Calls ---- */

void require_same_calls(const member &m) {
    const call &own = m.shared->calls[m.rank];
    for (int rank = 0; rank < m.n_ranks; rank++)
        if (const call &c = m.shared->calls[rank];
            c.kind != own.kind || c.n_bytes != own.n_bytes || c.captured_as != own.captured_as)
            emu::fail("ranks disagree: %d has %s of %zu bytes (capture %u), and %d has %s of %zu (capture %u)", m.rank,
                      KIND_NAMES[own.kind], own.n_bytes, own.captured_as, rank, KIND_NAMES[c.kind], c.n_bytes,
                      c.captured_as);
}

/* post(sent) writes what the rank sends; take(member) reads what all have sent. */
template <typename Post, typename Take>
nccl_result queue(nccl_comm comm, cudaStream_t stream, call c, Post post, Take take) {
    member &m = *comm->self;
    void *&connection = c.kind == SEND_RECV ? m.pairs : m.ring;
    if (!connection && cudaMalloc(&connection, CONNECTION_BYTES)) emu::fail("NCCL cannot connect the ranks now");
    m.stream = stream;
    c.captured_as = emu::is_capturing(stream) ? ++m.n_captured : 0;
    emu::enqueue(stream, [self = comm->self, c, post, take] {
        if (self->aborted) return;
        self->shared->calls[self->rank] = c;
        post(self->shared->sent[self->rank]);
        self->meet();
        require_same_calls(*self);
        take(*self);
        self->meet();
    });
    return SUCCESS;
}

void require_on_device(const void *memory, size_t n_bytes) {
    if (!emu::on_device(memory, n_bytes))
        emu::fail("overrun: NCCL was given %zu bytes that are not all there", n_bytes);
}

bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return (const char *)a < (const char *)b + b_bytes && (const char *)b < (const char *)a + a_bytes;
}

nccl_result all_gather(const void *from, void *to, size_t n_bytes, unsigned type, nccl_comm comm, cudaStream_t stream) {
    if (type != NCCL_TYPE_BYTE || n_bytes > MOST_SENT_BYTES) return INVALID_ARGUMENT;
    size_t all_bytes = comm->self->n_ranks * n_bytes;
    require_on_device(from, n_bytes);
    require_on_device(to, all_bytes);
    if (overlap(from, n_bytes, to, all_bytes) && from != (char *)to + comm->self->rank * n_bytes)
        emu::fail("an all-gather's buffers overlap, but it is not in place");
    auto take = [=](const member &m) {
        for (int rank = 0; rank < m.n_ranks; rank++) memcpy((char *)to + rank * n_bytes, m.shared->sent[rank], n_bytes);
    };
    return queue(
        comm, stream, {ALL_GATHER, n_bytes, 0}, [=](char *sent) { memcpy(sent, from, n_bytes); }, take);
}

/* Only of integers, since NCCL promises no order. */
nccl_result all_reduce(const void *from, void *to, size_t n_words, unsigned type, unsigned op, nccl_comm comm,
                       cudaStream_t stream) {
    size_t n_bytes = n_words * sizeof(uint32_t);
    if (type != NCCL_TYPE_WORD || op != NCCL_OP_SUM || n_bytes > MOST_SENT_BYTES) return INVALID_ARGUMENT;
    require_on_device(from, n_bytes);
    require_on_device(to, n_bytes);
    auto take = [=](const member &m) {
        uint32_t *__restrict sums = static_cast<uint32_t *>(memset(to, 0, n_bytes));
        for (int rank = 0; rank < m.n_ranks; rank++)
            for (size_t i = 0; i < n_words; i++) sums[i] += reinterpret_cast<const uint32_t *>(m.shared->sent[rank])[i];
    };
    return queue(
        comm, stream, {ALL_REDUCE, n_bytes, 0}, [=](char *sent) { memcpy(sent, from, n_bytes); }, take);
}

/* ---- Groups: only those with one send and one receive, all of one size, for each rank ---- */

struct group {
    bool open;
    nccl_comm comm;
    cudaStream_t stream;
    size_t n_bytes;
    char *sends[OP_MAX_RANKS], *receives[OP_MAX_RANKS];
};

thread_local group pending;

nccl_result group_start() {
    pending = {};
    pending.open = true;
    return SUCCESS;
}

nccl_result add_to_group(char **list, void *memory, size_t n_bytes, unsigned type, int peer, nccl_comm comm,
                         cudaStream_t stream) {
    if (type != NCCL_TYPE_BYTE || peer < 0 || peer >= comm->self->n_ranks) return INVALID_ARGUMENT;
    if (!pending.open) emu::fail("a send or receive outside a group would deadlock");
    if (list[peer] || (pending.comm && pending.n_bytes != n_bytes)) emu::fail("only even exchanges are emulated");
    require_on_device(memory, n_bytes);
    list[peer] = static_cast<char *>(memory);
    pending.comm = comm;
    pending.stream = stream;
    pending.n_bytes = n_bytes;
    return SUCCESS;
}

nccl_result send(const void *from, size_t n_bytes, unsigned type, int peer, nccl_comm comm, cudaStream_t stream) {
    return add_to_group(pending.sends, const_cast<void *>(from), n_bytes, type, peer, comm, stream);
}

nccl_result receive(void *to, size_t n_bytes, unsigned type, int peer, nccl_comm comm, cudaStream_t stream) {
    return add_to_group(pending.receives, to, n_bytes, type, peer, comm, stream);
}

nccl_result group_end() {
    group g = std::exchange(pending, {});
    int n_ranks = g.comm->self->n_ranks;
    if (n_ranks * g.n_bytes > MOST_SENT_BYTES) return INVALID_ARGUMENT;
    for (int i = 0; i < n_ranks; i++)
        for (int j = 0; j < n_ranks; j++)
            if (!g.sends[i] || !g.receives[j] || overlap(g.sends[i], g.n_bytes, g.receives[j], g.n_bytes))
                emu::fail("a group leaves a rank waiting, or receives over what it sends");
    auto post = [=](char *sent) {
        for (int peer = 0; peer < n_ranks; peer++) memcpy(sent + peer * g.n_bytes, g.sends[peer], g.n_bytes);
    };
    auto take = [=](const member &m) {
        for (int peer = 0; peer < n_ranks; peer++)
            memcpy(g.receives[peer], m.shared->sent[peer] + m.rank * g.n_bytes, g.n_bytes);
    };
    return queue(g.comm, g.stream, {SEND_RECV, g.n_bytes, 0}, post, take);
}

const char *get_error_string(nccl_result) { return "invalid argument"; }
const char *get_last_error(nccl_comm) { return "the emulator does not take it"; }

} // namespace

bool nccl_library_load(nccl_calls *calls, errmsg *) {
    *calls = {get_unique_id, comm_init_rank, comm_abort, all_gather,       all_reduce,    send,
              receive,       group_start,    group_end,  get_error_string, get_last_error};
    return true;
}

bool nccl_library_has_room(int, errmsg *) { return true; }
