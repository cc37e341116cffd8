/* The words of the built-in prompts. Any index is good: the lists wrap around. */
#pragma once

#include "common/buf.h"

const char *texts_question(int index);
const char *texts_follow_up(int index);
void texts_add_prose(buf *out, int n_tokens, uint64_t *random); /* Made-up sentences, of about that many tokens. */
