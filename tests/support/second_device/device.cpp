// A stand-in `cuda:0`. Its tensors have the CUDA dispatch key and lie in host memory. Each operation
// is held to CUDA's rules on devices and generators, is counted, and then runs the CPU's kernel on
// the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <set>

using namespace c10;
using at::Tensor;
using torch::jit::Stack;

namespace {

const Device GPU(DeviceType::CUDA, 0);
const DispatchKeySet CPU_KERNEL(DispatchKey::CPU);
const int UNWRITTEN = 0xFF;  // Reads as NaN.
const int WAITS_RAISE = 2;   // As in torch.cuda.set_sync_debug_mode.

std::atomic<int> operation_count, wait_count, debug_mode;

// ---- The device: its memory, its one stream and its generators ----

struct Memory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    if (data) std::memset(data, UNWRITTEN, bytes);
    return {data, data, &free_cpu, GPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return DeviceType::CUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  Device exchangeDevice(Device device) const override {
    setDevice(device);
    return GPU;
  }
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getNewStream(Device, int) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// As on CUDA, a seed gives other numbers than it does on the CPU.
struct Random final : GeneratorImpl {
  static constexpr uint64_t SALT = 0x5DEECE66;
  at::Generator host = at::detail::createCPUGenerator(SALT);

  Random() : GeneratorImpl(GPU, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return host.current_seed() ^ SALT; }
  uint64_t seed() override { return host.seed() ^ SALT; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Random();
    copy->host = host.clone();
    return copy;
  }
};

at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Random>());  // Outlives Python.
  return *generator;
}

// ---- The same bytes under the other device's name ----

void lay_out_like(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
}

Tensor tensor_over(Storage storage, const Tensor& like, DispatchKey key) {
  auto tensor =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  lay_out_like(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// It keeps the host's storage alive.
DataPtr device_pointer(const Storage& host) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  return DataPtr(host.mutable_data(), new Storage(host), release, GPU);
}

Tensor adopted(const Tensor& host) {
  const Storage& bytes = host.storage();
  Storage storage(Storage::use_byte_size_t(), bytes.nbytes(), device_pointer(bytes), &memory, true);
  return tensor_over(storage, host, DispatchKey::CUDA);
}

// ---- Operations ----

using Names = const std::set<std::string>;
// Their CPU kernels touch no data, and keep the tensor's device.
Names VIEWS = {"as_strided",   "view",            "_reshape_alias", "unfold",
               "view_as_real", "view_as_complex", "is_set_to"};
Names LAUNCH_NOTHING = {"empty", "empty_strided", "resize_", "_local_scalar_dense",
                        "_efficientzerotensor"};
Names WAIT = {"_local_scalar_dense", "nonzero",     "masked_select",      "equal",
              "_unique",             "_unique2",    "unique_consecutive", "unique_dim",
              "repeat_interleave",   "bincount",    "_linalg_eigh",       "_linalg_svd",
              "linalg_eig",          "linalg_lstsq"};
// These take a CPU tensor of no dimensions, as most pointwise operations do.
Names TAKE_HOST_SCALARS = {"fill_", "masked_fill_",        "index_fill_",
                           "where", "_local_scalar_dense", "_index_put_impl_"};

template <typename Function>
void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    std::vector<Tensor> mapped;
    for (auto& tensor : value.toTensorVector()) mapped.push_back(function(tensor));
    value = mapped;
  } else if (value.isOptionalTensorList()) {
    List<std::optional<Tensor>> mapped;
    for (auto& item : value.toListRef())
      mapped.push_back(item.isNone() ? std::nullopt : std::optional(function(item.toTensor())));
    value = mapped;
  }
}

// One call of an operation, whose arguments go to the host and whose results come back.
class Call {
 public:
  Call(const OperatorHandle& op, const std::string& name)
      : op(op), name(name), copies(name == "copy_"),
        indexes(name == "index" || name == "_index_put_impl_") {}

  void run(Stack& stack) {
    const auto& arguments = op.schema().arguments();
    IValue* given = &stack.back() + 1 - arguments.size();
    TORCH_CHECK(!indexes || given[0].toTensor().is_cuda(),
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
    for (size_t k = 0; k < arguments.size(); k++) to_host(given[k], arguments[k]);
    if (waits(given)) {
      wait_count++;
      TORCH_CHECK(debug_mode != WAITS_RAISE, "called a synchronizing CUDA operation");
    }
    {
      impl::ForceDispatchKeyGuard plain(
          DispatchKeySet(DispatchKey::BackendSelect),
          autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
      op.redispatchBoxed(CPU_KERNEL, &stack);
    }
    follow_resizes();
    for (size_t k = stack.size() - op.schema().returns().size(); k < stack.size(); k++)
      map_tensors(stack[k], [&](const Tensor& result) { return to_device(result); });
    if (has_entries && !LAUNCH_NOTHING.count(name) && !(copies && reads_host)) operation_count++;
  }

 private:
  template <typename T>
  struct Twins {
    T device, host;
  };

  const OperatorHandle& op;
  const std::string& name;
  const bool copies, indexes;
  bool reads_host = false, has_mask = false, has_entries = false;
  std::vector<Twins<Tensor>> tensors;
  std::map<StorageImpl*, Twins<Storage>> storages;

  void to_host(IValue& value, const Argument& argument) {
    if (value.isDevice()) {
      value = Device(kCPU);
    } else if (argument.name() == "generator") {
      at::Generator generator = value.isNone() ? default_generator() : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator.get<Random>()->host;
    } else {
      map_tensors(value, [&](const Tensor& tensor) { return host_twin(tensor, argument); });
    }
  }

  Tensor host_twin(const Tensor& tensor, const Argument& argument) {
    if (!tensor.defined()) return tensor;
    const bool is_index = indexes && argument.name() == "indices";
    has_mask |= is_index && tensor.scalar_type() == kBool;
    if (!tensor.is_cuda()) {
      TORCH_CHECK(copies || is_index || (tensor.dim() == 0 && takes_host_scalar(argument)),
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "cuda:0 and cpu! (", name, ", argument ", argument.name(), ")");
      reads_host |= copies || is_index;
      return tensor;
    }
    has_entries |= tensor.numel() > 0;
    for (auto& twins : tensors)
      if (twins.device.is_same(tensor)) return twins.host;
    const Storage& bytes = tensor.storage();
    auto& twins = storages[bytes.unsafeGetStorageImpl()];
    if (!twins.device)
      twins = {bytes, Storage(Storage::use_byte_size_t(), bytes.nbytes(),
                              DataPtr(bytes.mutable_data(), kCPU), GetCPUAllocator(), true)};
    tensors.push_back({tensor, tensor_over(twins.host, tensor, DispatchKey::CPU)});
    return tensors.back().host;
  }

  bool takes_host_scalar(const Argument& argument) const {
    if (argument.alias_info() && argument.alias_info()->isWrite()) return false;
    const bool strict = name.starts_with("clamp") || name.starts_with("addc");
    return TAKE_HOST_SCALARS.count(name) || (op.hasTag(at::Tag::pointwise) && !strict);
  }

  bool waits(const IValue* given) const {
    if (reads_host) return indexes || has_entries;
    // Writing one number through a mask is a masked_fill_, which does not count the mask.
    if (has_mask) return name == "index" || given[2].toTensor().numel() > 1;
    return WAIT.count(name);
  }

  void follow_resizes() {
    for (auto& [_, twins] : storages) {
      if (twins.device.data() == twins.host.data()) continue;
      twins.device.set_data_ptr_noswap(device_pointer(twins.host));
      twins.device.set_nbytes(twins.host.nbytes());
    }
    for (auto& [device, host] : tensors)
      if (device.sizes() != host.sizes() || device.strides() != host.strides())
        lay_out_like(device, host);
  }

  Tensor to_device(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& twins : tensors)
      if (twins.host.is_same(result)) return twins.device;
    if (copies) return result;
    has_entries |= result.numel() > 0;
    if (result._is_zerotensor()) return adopted(result.new_zeros(result.sizes()));
    const Storage& bytes = result.storage();
    for (auto& [_, twins] : storages)
      if (twins.host.is_alias_of(bytes)) return tensor_over(twins.device, result, DispatchKey::CUDA);
    if (name.starts_with("empty") && bytes.nbytes())
      std::memset(bytes.mutable_data(), UNWRITTEN, bytes.nbytes());
    return adopted(result);
  }
};

// The overloads of `set_`: (self), (self, tensor), (self, storage), and (self, storage, offset,
// sizes, strides).
void set_storage(Stack& stack, size_t count) {
  const auto given = torch::jit::pop(stack, count);
  const Tensor& self = given[0].toTensor();
  auto* tensor = self.unsafeGetTensorImpl();
  if (count > 1 && given[1].isTensor()) {
    tensor->set_storage_keep_dtype(given[1].toTensor().storage());
    lay_out_like(self, given[1].toTensor());
  } else if (count == 5) {
    tensor->set_storage_keep_dtype(given[1].toStorage());
    tensor->set_sizes_and_strides(given[3].toIntVector(), given[4].toIntVector(), given[2].toInt());
  } else {
    Storage storage =
        count > 1 ? given[1].toStorage() : Storage(Storage::use_byte_size_t(), 0, &memory, true);
    tensor->set_storage_keep_dtype(storage);
    tensor->set_storage_offset(0);
    tensor->set_sizes_contiguous({int64_t(storage.nbytes() / self.itemsize())});
  }
  stack.emplace_back(self);
}

void kernel(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  const std::string name = op.schema().name().substr(std::strlen("aten::"));
  if (VIEWS.count(name)) return op.redispatchBoxed(CPU_KERNEL, stack);
  if (name == "set_") return set_storage(*stack, op.schema().arguments().size());
  Call(op, name).run(*stack);
}

}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  void deviceSynchronize(DeviceIndex) const override {}
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<Random>(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// ---- What install.py calls ----

extern "C" {

// Give every operation with a CPU kernel one for CUDA.
void install() {
  SetAllocator(kCUDA, &memory);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (auto& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp(name);
    if (!name.name.starts_with("aten::") || !op || !op->hasSchema()) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_")
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&kernel>());
  }
}

void adopt_default_generator(GeneratorImpl* generator) {
  default_generator() = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

int operations() { return operation_count; }
int waits() { return wait_count; }
int sync_debug_mode() { return debug_mode; }
void set_sync_debug_mode(int mode) { debug_mode = mode; }
}
