// A cubin is an ELF file, with a section of attributes for each kernel. NVIDIA does not document
// them, but `cuobjdump --dump-elf` lists them.
#include "intercept/operands/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string_view>

namespace oversub {
namespace {

using Image = std::span<const std::byte>;

constexpr std::string_view kKernelInfo = ".nv.info.";

struct Attribute {
  enum Format : std::uint8_t { kHasPayload = 4 };
  enum Name : std::uint8_t { kParameter = 0x17, kLargeParameter = 0x45, kParametersSize = 0x19 };

  std::uint8_t format, name;
  std::uint16_t value;  // Or the payload's size.
};

struct Parameter {
  std::uint32_t symbol;
  std::uint16_t ordinal, offset;
  std::uint32_t bits;  // The size is in the top 14, or for a large one in the low 16.
};

Image part_of(Image image, std::uint64_t offset, std::uint64_t size) {
  if (offset > image.size() || size > image.size() - offset) throw std::out_of_range("cubin");
  return image.subspan(offset, size);
}

template <class T>
T read_at(Image image, std::uint64_t offset) {
  T value;
  std::memcpy(&value, part_of(image, offset, sizeof value).data(), sizeof value);
  return value;
}

// Nothing unless the parameters fill their space, which a new form of record would not.
std::optional<ParameterSizes> read_parameters(Image info) {
  ParameterSizes sizes;
  std::size_t end = 0, stated_end = 0;
  for (std::size_t at = 0; at < info.size();) {
    const auto attribute = read_at<Attribute>(info, at);
    at += sizeof attribute;
    if (attribute.name == Attribute::kParametersSize) stated_end = attribute.value;
    if (attribute.format != Attribute::kHasPayload) continue;
    if (attribute.name == Attribute::kParameter || attribute.name == Attribute::kLargeParameter) {
      const auto parameter = read_at<Parameter>(info, at);
      const std::size_t size =
          attribute.name == Attribute::kParameter ? parameter.bits >> 18 : parameter.bits & 0xffff;
      sizes.resize(std::max<std::size_t>(sizes.size(), parameter.ordinal + 1));
      sizes[parameter.ordinal] = size;
      end = std::max(end, parameter.offset + size);
    }
    at += attribute.value;
  }
  if (end != stated_end || std::ranges::count(sizes, 0) > 0) return std::nullopt;
  return sizes;
}

}  // namespace

KernelsByName read_cubin(Image cubin) try {
  const auto header = read_at<Elf64_Ehdr>(cubin, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64)
    return {};
  const auto section = [&](std::size_t index) {
    return read_at<Elf64_Shdr>(cubin, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  const auto contents = [&](const Elf64_Shdr& of) {
    return part_of(cubin, of.sh_offset, of.sh_size);
  };
  // Numbers that are too large for the header are in the first section's.
  const std::size_t count = header.e_shnum ? header.e_shnum : section(0).sh_size;
  const Image table =
      contents(section(header.e_shstrndx == SHN_XINDEX ? section(0).sh_link : header.e_shstrndx));
  const std::string_view names(reinterpret_cast<const char*>(table.data()), table.size());

  KernelsByName kernels;
  for (std::size_t index = 0; index < count; ++index) {
    const Elf64_Shdr each = section(index);
    std::string_view name = names.substr(each.sh_name);
    if (!name.starts_with(kKernelInfo)) continue;
    name = name.substr(kKernelInfo.size(), name.find('\0') - kKernelInfo.size());
    if (auto sizes = read_parameters(contents(each))) kernels.emplace(name, std::move(*sizes));
  }
  return kernels;
} catch (const std::out_of_range&) {
  return {};
}

}  // namespace oversub
