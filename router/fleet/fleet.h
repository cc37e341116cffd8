/* The workers, the queue in front of them, and failover. It reads no clock and owns no socket: events and the time
 * come in as arguments, and messages leave through fleet_io. One thread uses a fleet.
 *
 * Jobs and resets are called back only from fleet_receive, fleet_tick and fleet_dispatch. A callback may add, cancel
 * and free any job, its own included. */
#pragma once

#include "router/fleet/served_model.h"

#include <sys/queue.h>

enum {
    FLEET_TICK_MS = 250,
    FLEET_SILENT_TICKS = 12, /* A worker that says nothing for this long is lost. */
    FLEET_MAX_LOSSES = 3,    /* A job that has lost this many workers may be what kills them. */
    FLEET_MIN_UNSTARTED = 8, /* Even a full worker has this many jobs in hand, to start the moment it can. */
};

typedef struct fleet fleet;
typedef struct fleet_job fleet_job;
typedef TAILQ_HEAD(fleet_job_list, fleet_job) fleet_job_list;

typedef struct {
    void *context;
    bool (*send)(void *context, link_peer to, const Pb__ToWorker *message); /* False if the peer is gone. */
    void (*load)(void *context, served_model *model); /* Run served_model_load, and later call fleet_loaded. */
    void (*wake)(void *context);                      /* Call fleet_dispatch soon. */
} fleet_io;

typedef struct fleet_worker {
    link_peer peer;
    enum { FLEET_WORKER_LOADING, FLEET_WORKER_READY, FLEET_WORKER_REFUSED } state;
    char *id, *host, *device;
    uint32_t pid;
    Pb__Load load;
    served_model *model; /* NULL until its card arrives. */

    fleet_job_list jobs; /* In the order of submission. */
    uint32_t n_jobs, n_unstarted;
    uint64_t unstarted_pages;
    uint64_t reset_asked, reset_done;
    int silent_ticks;
    TAILQ_ENTRY(fleet_worker) next;
} fleet_worker;

typedef enum {
    FLEET_UNAVAILABLE, /* Nothing is wrong with the job: it may be tried again. */
    FLEET_BROKEN,
} fleet_failure;

typedef struct {
    /* The output has been checked against the job. After a failover, `started` comes again and tokens do not. */
    void (*output)(fleet_job *job, const Pb__Output *output, uint64_t now_ns);
    void (*failure)(fleet_job *job, fleet_failure kind, const char *message);
} fleet_job_handlers;

/* One choice of one request. The owner zeroes it, sets the first four fields, and keeps them until fleet_cancel. */
struct fleet_job {
    const Pb__Submit *submit; /* Its tokens are the prompt. Its id and choice are not read. */
    uint32_t choice;
    const served_model *model;
    const fleet_job_handlers *handlers;

    enum { FLEET_JOB_OUTSIDE, FLEET_JOB_QUEUED, FLEET_JOB_ASSIGNED, FLEET_JOB_DOOMED } state;
    fleet_worker *worker;
    uint64_t id; /* New for each submission, so that nothing from an earlier one is taken for it. */
    id_vec emitted;
    uint32_t n_pages;
    bool started, paused;
    int n_losses;
    uint64_t queued_ns;
    TAILQ_ENTRY(fleet_job) next;
};

typedef struct {
    size_t queued;
    uint64_t workers; /* That are ready. The next five fields are sums over them. */
    uint64_t running, waiting, pages, reserved_pages, cached_pages;
    uint64_t steps, parks, tokens_without_snapshot; /* These outlive the workers that counted them. */
    uint64_t failovers, lost_workers;
} fleet_totals;

fleet *fleet_new(const fleet_io *io, uint64_t worker_wait_ns);
void fleet_free(fleet *f); /* Accepts NULL. Every job has been cancelled. */

/* For the owner of the link and the clock. */
void fleet_receive(fleet *f, link_event *event, uint64_t now_ns); /* Takes the event's message. */
void fleet_loaded(fleet *f, served_model *model, bool usable);
void fleet_tick(fleet *f, uint64_t now_ns);     /* Every FLEET_TICK_MS. */
void fleet_dispatch(fleet *f, uint64_t now_ns); /* After any of the three above, and when woken. */

/* For the owners of jobs. */
void fleet_add(fleet *f, fleet_job *job, uint64_t now_ns);
void fleet_cancel(fleet *f, fleet_job *job); /* Ends every job, even one that is over. May be repeated. */
void fleet_pause(fleet *f, fleet_job *job, bool paused);

/* Empties the workers' prefix caches, and calls done once each has answered or gone. */
void fleet_reset_caches(fleet *f, void (*done)(void *context), void *context);
void fleet_forget_reset(fleet *f, const void *context); /* Its done is not called. */

served_model *fleet_model(const fleet *f); /* NULL until a worker has been ready; it stays when workers go. */
fleet_totals fleet_count(const fleet *f);
const fleet_worker *fleet_next_worker(const fleet *f, const fleet_worker *after); /* NULL starts and ends the list. */
