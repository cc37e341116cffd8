/* Shared by the two halves of the fleet: workers.c, which keeps the members, and jobs.c, which keeps their work. */
#pragma once

#include "router/fleet/fleet.h"

typedef struct {
    uint64_t id;
    void (*done)(void *context);
    void *context;
} fleet_reset;

struct fleet {
    fleet_io io;
    uint64_t worker_wait_ns;
    uint64_t had_worker_ns; /* The last time that a worker was ready. */
    fleet_totals totals;    /* But for the sums over workers. */

    TAILQ_HEAD(, fleet_worker) workers;
    served_model *model;
    VEC(fleet_reset) resets;
    uint64_t n_resets;

    fleet_job_list queue, doomed;
    VEC(fleet_job *) slots; /* The assigned jobs. The low half of a job's id is its slot. */
    id_vec free_slots;
    uint64_t n_submissions;
};

void fleet_take_step(fleet *f, fleet_worker *worker, const Pb__Step *step, uint64_t now_ns);
void fleet_recall_jobs(fleet *f, fleet_worker *worker); /* Back to the front of the queue. Calls nobody back. */
void fleet_expire_jobs(fleet *f, uint64_t now_ns);
/* Submits what the workers have room for. Stops early at a worker that cannot be reached, and returns it. */
fleet_worker *fleet_place_jobs(fleet *f);
