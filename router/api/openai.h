/* Words the decoder's events in OpenAI's chat and completion dialects. Each choice gathers what it has not yet sent:
 * a stream writes that out after every step, and a whole reply once, at the end. */
#pragma once

#include "router/api/generation.h"

typedef struct {
    uint64_t prompt, cached, completion, reasoning;
} token_usage;

/* Zeroed to start. The buffers hold JSON text. */
typedef struct {
    buf reasoning, answer;
    buf token_ids;
    buf logprobs;                          /* Chat: the entries. Completion: the numbers. */
    buf tokens, top_logprobs, text_offset; /* Completion only. */
    bool has_begun;
} openai_choice;

void openai_choice_free(openai_choice *c);
size_t openai_choice_bytes(const openai_choice *c);

decoder_sink openai_add_text; /* Its context is the choice. */
/* Notes the id and log-probabilities of the output's at-th token, where they were asked for. */
void openai_add_token(openai_choice *c, const generation *g, const Pb__Output *output, size_t at, size_t text_offset);

/* A reply or a chunk is a head, choices with commas between them, and a tail. */
void openai_write_head(const generation *g, const char *id, buf *out);
void openai_write_choice(openai_choice *c, const generation *g, uint32_t index, decoder_finish finish, buf *out);
void openai_write_tail(const generation *g, const token_usage *usage, bool is_first, buf *out); /* usage may be NULL. */
