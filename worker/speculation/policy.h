/* What speculation.c shares with stepwise.c, which decides when a stepwise drafter works. */
#pragma once

#include "worker/speculation/costs.h"
#include "worker/speculation/speculation.h"

enum { CONFIDENCE_LEVELS = 16 };

/* Estimates go stale unless what they advise against is sometimes tried. Such a trial comes at most once in TRIAL_STEPS
 * steps, and takes no more than one part in TRIAL_SHARE of the time. */
enum { TRIAL_STEPS = 64, TRIAL_SHARE = 400 };

typedef struct {
    float chance;
    sched_request *request;
} candidate;

struct speculation {
    speculation_config config;
    hit_rate calibration[MAX_DRAFTERS][2][CONFIDENCE_LEVELS]; /* By drafter, greediness and confidence. */
    hit_rate acceptance[MAX_DRAFTERS];
    costs costs;
    cost_load load; /* The sequences that sample in this step. */
    int depth;      /* The best number of device drafts for each of them, */
    double rate;    /* and the tokens per nanosecond that it should give. */
    bool is_trial;  /* The drafts that this step chooses are a trial. */
    unsigned n_steps_since_trial;
    double ns_since_trial;
    unsigned n_trials;
    VEC(candidate) candidates;

    /* For a stepwise drafter. */
    double trial_credit_ns;
    VEC(draft_job) jobs;
    VEC(request_drafts *) job_drafts;
};

/* The chance that the next token of the drafter with weights is right for a request. */
float policy_device_acceptance(const speculation *s, const request_drafts *d);
/* The tokens that one more draft after that drafter's proposal should add, less row_tokens for its row; at least 0. */
double policy_gain_of_another(const speculation *s, const request_drafts *d, proposal p, double row_tokens);
/* Makes drafter k's proposal the request's chosen one, if more tokens should be accepted from it. */
void policy_consider(const speculation *s, int k, request_drafts *d, const draft_input *in);

/* Has the stepwise drafter draft for those requests for which it pays, after a commit. Returns its passes. */
int stepwise_draft(speculation *s, const sched_batch *plan, request_drafts *const *drafts);

static inline float expected_tokens(const proposal *weighed) {
    float sum = 0;
    for (int j = 0; j < weighed->n; j++) sum += weighed->confidence[j];
    return sum;
}
