/* Shared by the parts of the fleet:
 *   workers.c    the members, and what they say
 *   models.c     the names that they serve, the catalog and the counts
 *   orders.c     draining, and emptying the caches
 *   jobs.c       a job's way from the queue to its last output
 *   placement.c  which worker takes a job, and when */
#pragma once

#include "common/id_map.h"
#include "router/fleet/fleet.h"

typedef struct {
    uint64_t id;
    void (*done)(void *context);
    void *context;
} fleet_reset;

struct fleet {
    fleet_io io;
    fleet_config config;
    uint64_t now_ns;  /* Of the latest event. */
    int waking_ticks; /* Left of the time after a freeze of this router in which workers' goodbyes come in. */

    TAILQ_HEAD(, fleet_worker) workers;
    id_map workers_by_peer;
    bool has_newcomers; /* Some worker may not have been asked for its card. */
    VEC(fleet_model *) models;
    catalog *catalog;
    VEC(fleet_reset) resets;
    uint64_t n_resets;

    fleet_job_list fresh; /* Those that have never started, oldest first. */
    fleet_job_list doomed;
    VEC(fleet_job *) slots; /* The assigned jobs. The low half of a job's id is its slot. */
    id_vec free_slots;
    uint64_t n_submissions;
};

/* body is the member of Pb__ToWorker that `kind` names. False if the worker is gone. */
bool workers_send(fleet *f, const fleet_worker *w, Pb__ToWorker__BodyCase kind, const void *body);
void workers_claim(fleet *f, fleet_worker *w);
void workers_follow_phase(fleet *f, fleet_worker *w); /* After a change of its phase or drain_ticks. */

fleet_model *models_find(const fleet *f, const char *name);
void models_join(fleet *f, fleet_worker *w); /* Publish the catalog after either. */
void models_leave(fleet_worker *w);
void models_publish(fleet *f);
void models_note_time(fleet *f); /* Notes which have workers, and takes those that long had none off the catalog. */
void models_free(fleet *f);

void orders_finish_resets(fleet *f);

typedef enum {
    RECALL_UNSTARTED, /* These two are for a drain. */
    RECALL_ALL,
    RECALL_UNREACHED, /* The rest are for a loss: one that no job can have caused, */
    RECALL_SILENT,    /* one that a job seldom causes, */
    RECALL_DEAD,      /* and one that a job may well have. */
} recall_cause;

void jobs_take_step(fleet *f, fleet_worker *w, const Pb__Step *step);
void jobs_recall(fleet *f, fleet_worker *w, recall_cause cause); /* To the front of the queue. Calls nobody back. */
void jobs_retry_stranded(fleet_model *m);                        /* When a worker has become ready. */
void jobs_expire(fleet *f);
/* Submits what the workers have room for. Stops early at a worker that cannot be reached, and returns it. */
fleet_worker *jobs_place(fleet *f, fleet_model *m);

/* Two workers in a row were lost before it had shown that it can run. */
static inline bool job_is_suspect(const fleet_job *job) { return job->n_losses >= 2; }
static inline bool job_is_idle(const fleet_job *job) { return job->started && job->paused; }
static inline uint32_t job_length(const fleet_job *job) { return (uint32_t)(job->submit->n_tokens + job->emitted.n); }

typedef struct {
    fleet_worker *worker; /* NULL if the job must wait, or is a misfit. */
    bool waits;           /* It is a suspect, and the worker is not yet clear for it. */
    /* Workers are ready, and none of them could ever run it. */
    enum { MISFIT_NONE, MISFIT_LENGTH, MISFIT_VOCABULARY } misfit;
    uint32_t n_pages, n_uncached;
    uint64_t cost;
} placement;

placement placement_choose(const fleet_model *m, const fleet_job *job);
bool placement_can_continue(const fleet_model *m, const fleet_job *job); /* On some worker, with the same bytes. */
bool placement_is_trying(const fleet_worker *w);                         /* Whether a suspect runs there. */
