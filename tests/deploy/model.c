/* A program over the model of test_model_bundles.py: `model FOLDER`. */
#include <assert.h>
#include <pthread.h>
#include <string.h>

#include "model.h"

#define FAILS(call, words) assert((call) == MODEL_BAD_ARGUMENT && strstr(model_message(), words))
#define IDS "ids \"?\?/ %s\n\303\251"

static model_model *model;
static int64_t ids[] = {3, 1, 4, 1, 5, 9};
static const char keep[] = {1, 1, 1, 1, 1, 0};

static float first_result(model_context *context, int64_t batch, int64_t length) {
    model_tensor result;
    assert(!model_set_input(context, IDS, "s64", (int64_t[]){batch, length}, 2, ids));
    assert(!model_set_input(context, "keep", "bool", (int64_t[]){batch, length, 1}, 3, keep));
    assert(!model_context_run(context) && !model_get_output(context, "out/0", &result));
    assert(!strcmp(result.type, "f32") && result.rank == 3 && result.shape[1] == length);
    assert(result.bytes == (size_t)(4 * batch * length * result.shape[2]));
    return *(const float *)result.data;
}

static void *serve(void *expected) {
    model_context *context;
    assert(!model_context_open(model, NULL, &context));
    for (int i = 0; i < 50; i++) assert(first_result(context, 1 + i % 2, 3) == *(float *)expected);
    model_context_close(context);
    return NULL;
}

static void mistakes(model_context *context) {
    model_tensor result;
    int64_t shape[] = {2, 3}, wrong[] = {3, 1, 4, 50, 5, 9};
    FAILS(model_get_output(context, "out/0", &result), "until a run");
    FAILS(model_set_input(context, "id", "s64", shape, 2, ids), "unknown input 'id'; the model has");
    FAILS(model_set_input(context, IDS, "s32", shape, 2, ids), "type s32; expected s64");
    FAILS(model_set_input(context, IDS, "s64", shape, 1, ids), "shape [2]; expected [batch, length]");
    FAILS(model_set_input(context, IDS, "s64", (int64_t[]){1, 9}, 2, ids), "length from 1 to 8");
    FAILS(model_set_input(context, IDS, "s64", (int64_t[]){-1, 1}, 2, ids), "batch from 1 to 2");
    FAILS(model_set_input(context, IDS, "s64", shape, 2, NULL), "is NULL");
    FAILS(model_set_input(context, IDS, "s64", shape, 2, wrong), "50 at element 3; use 0 to 49");
    FAILS(model_context_run(context), "is not set");
    assert(!model_set_input(context, IDS, "s64", shape, 2, ids));
    assert(!model_set_input(context, "keep", "bool", (int64_t[]){2, 2, 1}, 3, keep));
    FAILS(model_context_run(context), "keep has shape [2, 2, 1]");
    FAILS(model_set_size(context, "length", 9), "length is 9, outside its range, 1 to 8");
    FAILS(model_get_output(context, "out", &result), "unknown output");
}

int main(int argc, char **argv) {
    model_context *context;
    assert(argc == 2 && !strcmp(model_input_at(0)->name, IDS) && model_input_at(0)->high == 49);
    assert(!model_input_at(2) && model_output_at(0)->shape[0] == -1);
    assert(model_model_open("/nowhere", &model) == MODEL_BAD_FILE && !model);
    assert(!model_model_open(argv[1], &model) && !model_context_open(model, NULL, &context));
    mistakes(context);
    float expected = first_result(context, 2, 3);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) assert(!pthread_create(&threads[i], NULL, serve, &expected));
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    assert(model_self_check() == MODEL_UNCHECKED && !model_model_self_check(model));
    model_context_close(context);
    model_model_close(model);
    return 0;
}
