// CUDA IPC of paged memory: giving out handles, and opening those of other processes.
#include <system_error>

#include "base/notice.h"
#include "base/observers.h"
#include "intercept/call.h"
#include "intercept/ipc/sender.h"

namespace oversub::ipc {
namespace {

constexpr const char* kCure =
    "With OVERSUB_IPC=driver the sender uses the driver's own memory, "
    "which any process can open but which is not paged";

// Another process's array, mapped here.
class Received {
 public:
  Received(const Handle& handle, CUcontext context) : context_(context) {
    try {
      map_frames(handle);
    } catch (...) {
      unmap();
      throw;
    }
  }
  ~Received() {
    const InContext current(context_);
    driver().cuCtxSynchronize();  // Running work must not lose its memory.
    unmap();
  }
  Received(const Received&) = delete;

  CUdeviceptr address() const { return whole_.address; }

  int times_open = 0;

 private:
  void map_frames(const Handle& handle) {
    const Descriptor sender = connect_to(handle.sender);
    send(sender, &handle, sizeof handle);
    do {
      FrameMessage message;
      const Descriptor file = receive(sender, &message, sizeof message);
      if (message.status == CUDA_ERROR_NOT_FOUND) throw std::runtime_error("it has been freed");
      check(static_cast<CUresult>(message.status), "the sender's cuMemExportToShareableHandle");
      if (whole_.size == 0) {
        OVERSUB_CU(cuMemAddressReserve, &whole_.address, message.array_size, kGranule, 0, 0);
        whole_.size = message.array_size;
      }
      map_frame(file, message.frame_size);
    } while (mapped_ < whole_.size);

    const CUdevice device = device_of(context_);
    check(set_access(whole_.address, whole_.size, only(device)), "cuMemSetAccess");
    // These may not be peers of the GPU that it is on, and then the program cannot expect access.
    if (const GpuSet peers = GpuRegistry::instance().peers().of(device)) {
      set_access(whole_.address, whole_.size, peers);
    }
  }

  void map_frame(const Descriptor& file, Bytes size) {
    Gpu::Handle frame;
    OVERSUB_CU(cuMemImportFromShareableHandle, &frame,
               reinterpret_cast<void*>(std::intptr_t{file.get()}),
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const CUresult status = driver().cuMemMap(whole_.address + mapped_, size, 0, frame, 0);
    driver().cuMemRelease(frame);  // The mapping holds it.
    check(status, "cuMemMap");
    mapped_ += size;
  }

  void unmap() {
    if (mapped_ > 0) driver().cuMemUnmap(whole_.address, mapped_);
    if (whole_.size > 0) driver().cuMemAddressFree(whole_.address, whole_.size);
  }

  CUcontext context_;
  Extent whole_{};
  Bytes mapped_ = 0;
};

// As with the driver's handles, a context that opens one again gets the same address, and must
// close it as many times. Thread-safe, and never destroyed.
class Receiver {
 public:
  static Receiver& instance() {
    static Receiver& receiver = *new Receiver;
    return receiver;
  }

  CUdeviceptr open(const Handle& handle, CUcontext context) {
    if (handle.version != Handle::kVersion) {
      throw std::runtime_error("its handle is of version " + std::to_string(handle.version) +
                               ", so the sender has another release of oversub");
    }
    std::lock_guard lock(mutex_);
    Received& array = arrays_.try_emplace({handle, context}, handle, context).first->second;
    ++array.times_open;
    return array.address();
  }

  // False if it is not one of ours.
  bool close(CUdeviceptr address) {
    std::unique_lock lock(mutex_);
    const auto found = std::ranges::find(arrays_, address,
                                         [](const auto& entry) { return entry.second.address(); });
    if (found == arrays_.end()) return false;
    if (--found->second.times_open > 0) return true;
    const auto closing = arrays_.extract(found);
    lock.unlock();
    return true;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<Handle, CUcontext>, Received> arrays_;
};

// The driver shares no managed memory, and the program does not know that it was given any.
void explain_if_managed(Call& call, CUdeviceptr address) {
  ManagedMemory* memory = GpuRegistry::instance().managed();
  if (!memory || !memory->allocation_at(address)) return;
  call.at_exit = [](CUresult& result) {
    if (result == CUDA_SUCCESS) return;
    alert(
        std::string("cannot send an array to another process through CUDA IPC: it is in managed ") +
        "memory. Use paged memory (--memory paged). " + kCure);
  };
}

void get_handle(Call& call, cuIpcGetMemHandle_params& params) {
  Pager* pager = pagers().at(params.dptr);
  const auto whole = pager ? pager->table().extent_of(params.dptr) : std::nullopt;
  if (!params.pHandle) return;
  if (!whole) return explain_if_managed(call, params.dptr);
  params.dptr = 0;
  try {
    const OwnCalls own;
    const Handle handle = Sender::instance().offer(*pager, *whole);
    call.answer(CUDA_SUCCESS);
    call.at_exit = [output = params.pHandle, handle](CUresult&) { *output = handle.bytes(); };
  } catch (const std::runtime_error& error) {
    const auto* no_room = dynamic_cast<const PagingError*>(&error);
    alert(std::string("cannot send an array to another process through CUDA IPC: ") + error.what() +
          ". " + kCure + (no_room ? observers().describe_gpu_holders() : ""));
    call.answer(no_room ? no_room->status : CUDA_ERROR_NOT_SUPPORTED);
  }
}

template <class Params>
void open_handle(Call& call, Params& params) {
  const auto handle = Handle::from(params.handle);
  if (!handle || !params.pdptr || !call.context) return;
  params.handle = {};
  const auto fail = [&](const std::string& reason) {
    alert("cannot open an array that another process sent through CUDA IPC: " + reason);
    call.answer(CUDA_ERROR_INVALID_HANDLE);
  };
  try {
    const OwnCalls own;
    const CUdeviceptr address = Receiver::instance().open(*handle, call.context);
    call.answer(CUDA_SUCCESS);
    call.at_exit = [output = params.pdptr, address](CUresult&) { *output = address; };
  } catch (const std::system_error& error) {
    fail(std::string(error.what()) + ". The sender must still be running, as this user and with " +
         "the same shared folder (see OVERSUB_SHARED_DIR). " + kCure);
  } catch (const DriverError& error) {
    fail(std::string(error.what()) + ". " + kCure);
  } catch (const std::runtime_error& error) {
    fail(error.what());
  }
}

}  // namespace
}  // namespace oversub::ipc

void oversub::add_ipc_handlers(Handlers& handlers) {
  const auto get = [](Call& call, auto& params) { ipc::get_handle(call, params); };
  const auto open = [](Call& call, auto& params) { ipc::open_handle(call, params); };
  const auto close = [](Call& call, auto& params) {
    const OwnCalls own;
    if (!ipc::Receiver::instance().close(params.dptr)) return;
    params.dptr = 0;
    call.answer(CUDA_SUCCESS);
  };
  OVERSUB_ON(kAlways, cuIpcGetMemHandle, get);
  OVERSUB_ON(kAlways, cuIpcOpenMemHandle, open);
  OVERSUB_ON(kAlways, cuIpcOpenMemHandle_v2, open);
  OVERSUB_ON(kAlways, cuIpcCloseMemHandle, close);
}
