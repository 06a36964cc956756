// Uses CUPTI as PyTorch's profiler does. With RECORDS it is the part of CUPTI that the simulated
// one lacks.
#include <cstddef>
#include <cstdint>

struct Record {
  std::uint32_t kind, id;
  std::uint64_t start, end;
  std::uint32_t process, thread, correlation;
};

extern "C" {

#ifdef RECORDS

int cuptiActivityGetNextRecord(Record* buffer, std::size_t size, Record** record) {
  constexpr int kNoMore = 12;
  *record = *record ? *record + 1 : buffer;
  return *record < buffer + size / sizeof(Record) ? 0 : kNoMore;
}

#else

int cuptiSubscribe(void** subscriber, void (*callback)(), void* user);
int cuptiUnsubscribe(void* subscriber);
int cuptiActivityGetNextRecord(Record* buffer, std::size_t size, Record** record);

int subscribe_and_leave() {
  void* subscriber = nullptr;
  const int status = cuptiSubscribe(&subscriber, [] {}, nullptr);
  return status ? status : cuptiUnsubscribe(subscriber);
}

// One bit for each record that it is given.
int read_records(Record* buffer, std::size_t size) {
  int given = 0;
  for (Record* record = nullptr; cuptiActivityGetNextRecord(buffer, size, &record) == 0;) {
    given |= 1 << (record - buffer);
  }
  return given;
}

#endif
}
