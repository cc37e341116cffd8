#include "admin/ballast/supervisor.h"

#include "common/log.h"
#include "common/mem.h"
#include "common/util.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* A child that dies within STEADY_SECONDS of its start waits longer each time. */
enum { STEADY_SECONDS = 10, FIRST_DELAY_MS = 50, MAX_DELAY_MS = 5000, MAX_FAILED_STARTS = 5 };
enum { ROUTER, WORKER, N_CHILDREN };

typedef struct {
    const char *role;
    pid_t pid; /* 0 while it is not running. */
    uint64_t started_ns, restart_ns;
    int delay_ms;
    int n_starts, n_failed_starts;
} child;

typedef struct {
    router_config router;
    const worker_config *worker;
    child children[N_CHILDREN];
    sigset_t signals;
    bool stopping;
    int status;
} supervisor;

int run_router(const router_config *config) {
    errmsg err;
    log_setup("router", LOG_LEVEL_INFO);
    if (router_run(config, &err)) return EXIT_SUCCESS;
    log_error("%s", err.text);
    return EXIT_FAILURE;
}

int run_worker(const worker_config *config, const char *router_address) {
    errmsg err;
    log_setup("worker", LOG_LEVEL_INFO);
    int status = worker_run(config, router_address, &err);
    log_error("%s", err.text);
    return status;
}

/* The router's end is the server's. It drains on a first SIGTERM, and fails its open requests on a second. */
static void stop(supervisor *s, int status, int router_signal) {
    s->status = MAX(s->status, status);
    s->stopping = true;
    if (s->children[ROUTER].pid) kill(s->children[ROUTER].pid, router_signal);
}

/* With no worker there is nothing to drain, and the cause stays the last line of the log. */
static void give_up(supervisor *s) { stop(s, EXIT_FAILURE, SIGKILL); }

static void spawn(supervisor *s, child *c) {
    pid_t parent = getpid(), pid = fork();
    if (pid < 0) {
        log_error("cannot start the %s: %s", c->role, strerror(errno));
        give_up(s);
        return;
    }
    if (pid) {
        c->pid = pid;
        c->started_ns = clock_ns();
        c->n_starts++;
        return;
    }
    setpgid(0, 0); /* Ctrl-C reaches the supervisor alone, which ends the children in order. */
    signal(SIGTTOU, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(EXIT_FAILURE);
    sigprocmask(SIG_UNBLOCK, &s->signals, NULL);
    bool is_router = c == &s->children[ROUTER];
    prctl(PR_SET_NAME, is_router ? "ballast-router" : "ballast-worker");
    _exit(is_router ? run_router(&s->router) : run_worker(s->worker, s->router.link));
}

/* A router that is draining still needs its worker. */
static bool is_wanted(const supervisor *s, const child *c) {
    return !s->stopping || (c == &s->children[WORKER] && s->children[ROUTER].pid && s->status == EXIT_SUCCESS);
}

static void on_death(supervisor *s, child *c, int status) {
    c->pid = 0;
    if (!is_wanted(s, c)) return;
    bool failed_start = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE;
    c->n_failed_starts = failed_start ? c->n_failed_starts + 1 : 0;
    /* A first start that fails has said why, and would fail again. A later one may only need time. */
    if (failed_start && (c->n_starts == 1 || c->n_failed_starts == MAX_FAILED_STARTS)) {
        if (c->n_starts > 1)
            log_error("the %s failed to start %d times in a row; giving up", c->role, MAX_FAILED_STARTS);
        give_up(s);
        return;
    }
    bool steady = clock_ns() - c->started_ns > STEADY_SECONDS * SECOND_NS;
    c->delay_ms = steady || !c->delay_ms ? FIRST_DELAY_MS : MIN(2 * c->delay_ms, MAX_DELAY_MS);
    c->restart_ns = clock_ns() + c->delay_ms * MS_NS;
    if (WIFSIGNALED(status))
        log_warn("the %s died (%s); restarting it", c->role, strsignal(WTERMSIG(status)));
    else
        log_warn("the %s exited with status %d; restarting it", c->role, WEXITSTATUS(status));
}

static void reap(supervisor *s) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (child *c = s->children; c < s->children + N_CHILDREN; c++)
            if (c->pid == pid) on_death(s, c, status);
}

/* Starts the children that are due, and returns how long nothing else will be. */
static uint64_t spawn_due(supervisor *s) {
    uint64_t wait_ns = 3600 * SECOND_NS, now_ns = clock_ns();
    for (child *c = s->children; c < s->children + N_CHILDREN; c++) {
        if (!is_wanted(s, c)) continue;
        if (!c->pid && c->restart_ns <= now_ns) spawn(s, c);
        if (!c->pid) wait_ns = MIN(wait_ns, c->restart_ns - MIN(c->restart_ns, now_ns));
    }
    return wait_ns;
}

static void run(supervisor *s) {
    while (!s->stopping || s->children[ROUTER].pid) {
        uint64_t wait_ns = spawn_due(s);
        if (s->stopping && !s->children[ROUTER].pid) break; /* Its fork failed, so no signal will come. */
        struct timespec timeout = {(time_t)(wait_ns / SECOND_NS), (long)(wait_ns % SECOND_NS)};
        int received = sigtimedwait(&s->signals, NULL, &timeout);
        if (received > 0 && received != SIGCHLD) stop(s, EXIT_SUCCESS, SIGTERM);
        reap(s);
    }
    pid_t worker = s->children[WORKER].pid;
    if (worker && !kill(worker, SIGKILL)) waitpid(worker, NULL, 0);
}

int supervise(const router_config *router, const worker_config *worker) {
    supervisor s = {.router = *router, .worker = worker, .children = {{.role = "router"}, {.role = "worker"}}};
    sigemptyset(&s.signals);
    for (const int *number = (const int[]){SIGCHLD, SIGTERM, SIGINT, 0}; *number; number++)
        sigaddset(&s.signals, *number);
    struct sigaction hangup;
    sigaction(SIGHUP, NULL, &hangup);
    if (hangup.sa_handler != SIG_IGN) sigaddset(&s.signals, SIGHUP); /* nohup is obeyed. */
    sigprocmask(SIG_BLOCK, &s.signals, NULL);
    signal(SIGPIPE, SIG_IGN); /* A log reader that goes away ends no process. */
    signal(SIGCHLD, SIG_DFL); /* If the parent ignored it, deaths would go unseen. */

    char folder[] = "/tmp/ballast-XXXXXX";
    if (!mkdtemp(folder)) {
        log_error("cannot make a private folder in /tmp: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    char *address = mem_printf("ipc://%s/link", folder);
    s.router.link = address;
    run(&s);
    unlink(address + strlen("ipc://"));
    rmdir(folder);
    free(address);
    return s.status;
}
