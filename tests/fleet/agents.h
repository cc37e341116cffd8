/* Coding agents on 64 replicas of a 27B hybrid behind two routers.
 *
 * Each agent holds one conversation after another. A conversation opens with one of eight system prompts, and each turn
 * sends all of it again, with the last reply and a tool's result, through either router. An agent's conversations
 * depend on the seed alone, so every policy meets the same ones, and a faster policy gets through more of them. */
#pragma once

#include <stdint.h>

typedef enum {
    POLICY_FLEET,
    POLICY_ROUND_ROBIN, /* Each router takes the replicas in turn. They cache and schedule as they do for the fleet. */
    POLICY_STICKY,      /* The same for a conversation's first turn, and its later turns follow that one. */
} agents_policy;

typedef struct {
    uint64_t seed;
    agents_policy policy;
    uint32_t n_agents;
    uint32_t warm_seconds, seconds; /* Turns count if they are sent after the first, and before both have passed. */
} agents_run;

typedef struct {
    uint32_t n_turns;
    double median_ms, p99_ms, longest_ms; /* To the first token. */
    double hit_rate;
    double busy; /* The share of the time that replicas were in a step. */
} agents_result;

agents_result agents_simulate(const agents_run *run); /* Asserts that every turn finishes. */
