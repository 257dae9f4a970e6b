// The thread pool. A task's result never depends on which thread runs it.
#pragma once

#include <cstddef>

#include "api.h"

namespace samesay {

void set_threads(int count);
int thread_count();

// Runs task(context, 0..count-1) and returns when all have ended.
void run_tasks(Index count, void (*task)(const void*, Index), const void* context);

template <class Task>
void parallel(Index count, const Task& task) {
  run_tasks(
      count, [](const void* self, Index i) { (*static_cast<const Task*>(self))(i); }, &task);
}

// Memory that belongs to the calling thread, valid until it next asks for the same use.
enum class Use { call, task };
void* scratch(Use use, size_t bytes);

}  // namespace samesay
