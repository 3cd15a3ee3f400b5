/* A stand-in for libnvidia-ml.so.1, with the structures of nvml.h, for the real binding to load.
 *
 * TEST_GPUS is the number of GPUs. TEST_FAULT may be:
 *   old    a driver without GPM, version 2 of the memory call, or the new name for throttle reasons
 *   mig    GPU 0 has two MIG instances
 *   xid    GPU 1 raises XID 31 once
 *   lost   GPU 1 falls off the bus after its first sample
 *   hang   the second sample never returns
 *   idle   no GPU has work
 *   reset  GPU 1 raises XID 154 once, and asks to be reset
 *   none   the driver is not loaded
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned index, instance, samples, watched; } Gpu;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { Gpu *gpu; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned id, status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; u64 *first, *second; Metric metrics[]; } MetricsGet;

static Gpu gpus[64], instances[2];
static unsigned count, raised;
static const char *fault = "";
static u64 ticks;
static int device; /* Stands for /dev/nvidiactl. */

static int is(const char *name) { return !strcmp(fault, name); }
static int lost(Gpu *gpu) { return is("lost") && gpu->index == 1 && gpu->samples > 1; }
static int split(Gpu *gpu) { return is("mig") && gpu->index == 0; }
#define GET(name, value) int name(Gpu *gpu, unsigned *out) { *out = (value); return lost(gpu) ? LOST : OK; }

int nvmlInitWithFlags(unsigned flags) {
    if (getenv("TEST_FAULT")) fault = getenv("TEST_FAULT");
    count = atoi(getenv("TEST_GPUS"));
    for (unsigned i = 0; i < count; i++) gpus[i].index = i;
    instances[0].instance = 7, instances[1].instance = 8;
    if (is("none")) return NO_DRIVER;
    device = open("/dev/zero", O_RDONLY);
    return OK;
}
int nvmlShutdown(void) { return close(device); }
const char *nvmlErrorString(int status) { return "test error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu **out) { *out = &gpus[i]; return lost(*out) ? LOST : OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) { snprintf(out, size, "GPU-%08x", gpu->index); return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) {
    snprintf(out, size, "NVIDIA H100%s", gpu->instance ? " MIG 1g.10gb" : "");
    return OK;
}
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *out) { sprintf(out->bus_id, "00000000:%02X:00.0", 0x1A + gpu->index); return OK; }

GET(nvmlDeviceGetPowerUsage, 631950)
GET(nvmlDeviceGetEnforcedPowerLimit, 700000)
GET(nvmlDeviceGetCurrPcieLinkGeneration, 4)
GET(nvmlDeviceGetMaxPcieLinkGeneration, 5)
GET(nvmlDeviceGetCurrPcieLinkWidth, 8)
GET(nvmlDeviceGetMaxPcieLinkWidth, 16)
GET(nvmlDeviceGetMaxMigDeviceCount, 7)
GET(nvmlDeviceGetGpuInstanceId, gpu->instance)
int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *out) { *out = 59; return OK; }
int nvmlDeviceGetClockInfo(Gpu *gpu, unsigned clock, unsigned *out) { *out = clock == 1 ? 1980 : 2619; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *out) { *out = gpu->index ? 0x1 : 0x24; return OK; }
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, u64 *out) {
    return is("old") ? NOT_SUPPORTED : nvmlDeviceGetCurrentClocksThrottleReasons(gpu, out);
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *out) {
    out[0] = is("idle") ? 0 : 75, out[1] = 25;
    return split(gpu) ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 *out) { out[0] = 80ULL << 30, out[2] = 21ULL << 30; return OK; }
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *out) {
    out->total = (gpu->instance ? 10ULL : 80ULL) << 30, out->used = (is("idle") ? 0 : gpu->instance ? 2ULL : 20ULL) << 30;
    return is("old") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetFieldValues(Gpu *gpu, int wanted, Field *fields) {
    if (++gpu->samples > 1 && is("hang")) for (;;) pause();
    for (Field *field = fields; field < fields + wanted; field++) {
        field->type = 3, field->status = OK;
        switch (field->id) {
        case 3: field->value = 12; break;
        case 4: field->value = 0; break;
        case 230: field->value = is("reset"); break;
        case 82: field->type = 1, field->value = 0xdead00000000 + 54; break;
        case 94: field->value = 100 + 3 * gpu->samples; break;
        case 38: case 52: field->value = gpu->samples; break;
        /* The sum over all links needs the scope UINT_MAX. */
        case 138: case 139: field->value = gpu->samples * (field->scope == ~0U ? 1000 : 1) * (field->id - 137); break;
        default: field->status = NOT_SUPPORTED;
        }
    }
    return lost(gpu) ? LOST : OK;
}

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) { *current = *pending = split(gpu); return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned slot, Gpu **out) {
    if (slot != 0 && slot != 3) return NOT_FOUND;
    *out = &instances[slot / 3];
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *room, Process *out) {
    if (is("idle")) { *room = 0; return OK; }
    if (!out) { *room = 1; return TOO_SMALL; }
    *room = 1, out->pid = 1000 + gpu->index;
    return OK;
}

int nvmlEventSetCreate(void **out) { *out = &raised; return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, void *set) { gpu->watched = types & 8; return OK; }
int nvmlEventSetWait_v2(void *set, Event *out, unsigned timeout_ms) {
    if (!(is("xid") || is("reset")) || !gpus[1].watched || raised++) return TIMEOUT;
    out->gpu = &gpus[1], out->type = 8, out->data = is("reset") ? 154 : 31;
    return OK;
}

int nvmlGpmQueryDeviceSupport(Gpu *gpu, unsigned *out) { out[1] = !is("old"); return OK; }
int nvmlGpmSampleAlloc(u64 **out) { *out = calloc(2, sizeof(u64)); return OK; }
int nvmlGpmSampleFree(u64 *sample) { free(sample); return OK; }
int nvmlGpmMigSampleGet(Gpu *gpu, unsigned instance, u64 *out) { out[0] = ++ticks, out[1] = instance; return OK; }
int nvmlGpmSampleGet(Gpu *gpu, u64 *out) { return nvmlGpmMigSampleGet(gpu, 0, out); }
int nvmlGpmMetricsGet(MetricsGet *get) {
    if (!get->first[0] || get->first[0] >= get->second[0]) return 2;
    for (Metric *metric = get->metrics; metric < get->metrics + get->count; metric++) {
        metric->status = metric->id == 3 ? NOT_SUPPORTED : OK;
        metric->value = metric->id * 10.0 + get->second[1];
    }
    return OK;
}
