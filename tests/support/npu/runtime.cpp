// The CANN calls that must do more than be logged; stubs.py appends the rest.
// Device memory is the host's, and copies happen at once. Kernels do nothing.

#include <stdio.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

using Word = uintptr_t;

struct Call {
  const char* name;
  Word arguments[6];
};

// Never destroyed: torch_npu still calls CANN while the process exits.
static auto& calls = *new std::vector<Call>;
static auto& calls_lock = *new std::mutex;
static auto& shapes = *new std::deque<std::vector<int64_t>>;
static thread_local int32_t device = -1;
static char contexts[64];

#define LOG(...) log_call(__func__, __VA_ARGS__)
#define LOGGED(name) \
  int name(Word a, Word b, Word c, Word d, Word e, Word f) { return LOG(a, b, c, d, e, f); }
#define SILENT(name) \
  int name() { return 0; }
#define HANDLE(name) \
  void* name() { return contexts; }
// Python carries these out. No collective has more than ten arguments.
#define COLLECTIVE(name)                                                                     \
  int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j) { \
    Word arguments[] = {a, b, c, d, e, f, g, h, i, j};                                       \
    return run_collective(#name, arguments);                                                 \
  }

template <typename... Arguments>
static int log_call(const char* name, Arguments... arguments) {
  std::lock_guard<std::mutex> held(calls_lock);
  calls.push_back({name, {(Word)arguments...}});
  return 0;
}

template <typename Value, typename Given>
static int give(Value* place, Given value) {
  *place = value;
  return 0;
}

// Filled with NaN of every format, so that nothing can rely on what was there.
static int allocate(void** memory, size_t size) {
  if (posix_memalign(memory, 512, size)) return 207001;
  memset(*memory, 0xFF, size);
  return 0;
}

extern "C" {

// Not part of CANN: what Python sets and calls.

char chip[32] = "Ascend910B1";
uint32_t device_count = 1;
int (*run_collective)(const char*, Word*);

size_t take_calls(Call* into, size_t room) {
  std::lock_guard<std::mutex> held(calls_lock);
  size_t count = std::min(room, calls.size());
  std::copy_n(calls.begin(), count, into);
  calls.erase(calls.begin(), calls.begin() + count);
  return count;
}

void expect_shape(int64_t* sizes, size_t count) { shapes.emplace_back(sizes, sizes + count); }
void forget_shapes() { shapes.clear(); }

// Sets the strings aside, and the second time puts them back.
void set_aside(std::unordered_set<std::string>* set) {
  static std::unordered_set<std::string> aside;
  aside.empty() ? aside.swap(*set) : set->merge(aside);
}

// torch_npu's pluggable allocator. Its own tells of these only by calling Python, which swallows
// an exception whenever unwinding the stack frees a tensor.

void* allocate_block(size_t size, int, void* stream) {
  void* memory = nullptr;
  if (size && !allocate(&memory, size)) LOG(memory, size, stream);
  return memory;
}

// Python releases it, once gloo cannot be writing to it.
void free_block(void* memory) { memory && LOG(memory); }
void release(void* memory) { free(memory); }

void record_stream(void* memory, Word* stream) { LOG(memory, stream[1]); }  // Its id.
void erase_stream(void* memory, Word* stream) { LOG(memory, stream[1]); }

// The host.

const char* aclrtGetSocName() { return chip; }
const char* aclGetRecentErrMsg() { return "The stubs of CANN refused this call."; }
const char* HcclGetErrorString() { return aclGetRecentErrMsg(); }
int aclsysGetCANNVersion(int, char* version) { return !strcpy(version, "9.1.0"); }
int aclsysGetVersionStr(char*, char* version) { return aclsysGetCANNVersion(0, version); }
int aclGetDeviceCapability(uint32_t, int, int64_t* value) { return give(value, 1); }
int aclrtGetDeviceCount(uint32_t* count) { return give(count, device_count); }

// As in CANN, each thread has its own device, and none at first.

int aclrtSetDevice(int32_t index) { return (uint32_t)index < device_count ? give(&device, index) : 107001; }
int aclrtGetDevice(int32_t* index) { return device < 0 ? 107002 : give(index, device); }
int aclrtSetCurrentContext(char* context) { return aclrtSetDevice(context - contexts); }
int aclrtGetCurrentContext(void** context) {
  return device < 0 ? 107002 : give(context, contexts + device);
}

// Streams and events.

int aclrtCreateStream(void** stream) { return give(stream, malloc(1)); }
int aclrtCreateStreamWithConfig(void** stream) { return aclrtCreateStream(stream); }
int aclrtCreateEventWithFlag(void** event) { return give(event, malloc(1)); }
int aclrtCreateEventExWithFlag(void** event) { return aclrtCreateEventWithFlag(event); }
int aclrtQueryEventStatus(void*, int* complete) { return give(complete, 1); }
int aclrtStreamQuery(void*, int* busy) { return give(busy, 0); }
int aclrtEventElapsedTime(float* milliseconds) { return give(milliseconds, 0); }

// Memory.

int aclrtGetMemInfo(int, size_t* free_bytes, size_t* total_bytes) {
  return give(free_bytes, *total_bytes = size_t{64} << 30);
}

int aclrtMalloc(void** memory, size_t size) { return LOG(0, size) + allocate(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return LOG(0, size) + allocate(memory, size); }
int aclrtFree(void* memory) { return free(memory), LOG(memory); }
int aclrtFreeHost(void* memory) { return free(memory), LOG(memory); }

// torch_npu 2.12 takes pinned memory this way under `expandable_segments`.
int aclrtMallocPhysical(void** handle, size_t size) { return LOG(0, size) + give(handle, contexts); }
int aclrtReserveMemAddress(void** memory, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *memory == MAP_FAILED ? 207001 : LOG(*memory, size);
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  memmove(to, from, size);
  return LOG(to, room, from, size, kind);
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, void* stream) {
  memmove(to, from, size);
  return LOG(to, room, from, size, kind, stream);
}

// The shape of a result that depends on values, such as nonzero's. torch_npu frees the array.
int aclGetViewShape(void*, int64_t** sizes, uint64_t* count) {
  if (shapes.empty()) return 100000;
  *count = shapes.front().size();
  std::copy_n(shapes.front().begin(), *count, *sizes = new int64_t[*count]);
  shapes.pop_front();
  return LOG(0);
}

// The one kernel that computes: an all-gather pads its rows, and not by an operator of torch's.

static thread_local struct Row {
  char* data;
  size_t size;
} earlier, latest;

void* aclCreateTensor(int64_t* sizes, size_t dimensions, int dtype, int64_t* strides,
                      int64_t offset, int, int64_t*, size_t, char* data) {
  static const int widths[] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1};  // By CANN's numbers.
  int width = dtype == 27 ? 2 : dtype >= 0 && dtype <= 12 ? widths[dtype] : 0;
  bool is_row = dimensions == 2 && sizes[0] == 1 && (strides[1] == 1 || sizes[1] == 1);
  earlier = latest;
  latest = {data + offset * width, size_t(is_row ? sizes[1] * width : 0)};
  return contexts;
}

// Logged as a copy within the device would be.
int aclnnConstantPadNd(void*, size_t, void*, void* stream) {
  Row to = earlier, from = latest;  // torch_npu describes its last argument first.
  if (from.size > to.size) from.size = 0;
  memmove(to.data, from.data, from.size);
  return LOG(to.data, to.size, from.data, from.size, 3, stream);
}

uint32_t HcclGetCommConfigCapability() { return 12; }
int HcclGetCommAsyncError(void*, int* error) { return give(error, 0); }
int HcclGetCommName(size_t comm, char* name) { return sprintf(name, "%zu", comm) < 0; }
}
