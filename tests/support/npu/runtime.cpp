// The CANN calls that must do more than return a status; stubs.py appends the rest.
// With `device_present` unset every call fails, as on a host without a driver.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_set>

extern "C" {

int device_present = 0;

static int status() { return device_present ? 0 : 100000; }

static int new_handle(void** handle) {
  *handle = malloc(1);
  return status();
}

static int allocate(void** memory, size_t size) {
  return posix_memalign(memory, 512, size) ? 207001 : status();
}

const char* aclrtGetSocName() { return "Ascend910B1"; }
const char* aclGetRecentErrMsg() { return "CANN is stubbed out, so no kernel can run"; }

// Reporting success would leave a real npu tensor holding garbage.
int aclopCompileAndExecute() { return 100000; }

int aclGetDeviceCapability(uint32_t, int, int64_t* value) {
  *value = 1;
  return status();
}

int aclrtGetDeviceCount(uint32_t* count) {
  *count = device_present;
  return status();
}

int aclrtGetDevice(int32_t* device) {
  *device = 0;
  return status();
}

int aclrtGetMemInfo(int, size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = size_t{64} << 30;
  return status();
}

int aclrtGetCurrentContext(void** context) {
  static char only_context;
  *context = &only_context;
  return status();
}

int aclrtCreateStream(void** stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return new_handle(stream); }
int aclrtCreateEventWithFlag(void** event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void** event) { return new_handle(event); }

int aclrtQueryEventStatus(void*, int* complete) {
  *complete = 1;
  return status();
}

int aclrtStreamQuery(void*, int* busy) {
  *busy = 0;
  return status();
}

int aclrtEventElapsedTime(float* milliseconds) {
  *milliseconds = 0;
  return status();
}

int aclrtMalloc(void** memory, size_t size) { return allocate(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return allocate(memory, size); }

int aclrtMemcpy(void* to, size_t, const void* from, size_t size) {
  memmove(to, from, size);
  return status();
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size) {
  return aclrtMemcpy(to, room, from, size);
}

// Not part of CANN: ctypes cannot call a C++ method on its own. See loader.py.
void clear_string_set(std::unordered_set<std::string>* set) { set->clear(); }
}
