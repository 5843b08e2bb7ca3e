// Reuses the memory of large CPU tensors, without ever holding much more than the tensors' own peak.
//
// Paddle takes each tensor from posix_memalign, and has no setting that changes this. glibc can then either map fresh
// pages every time, which costs a fault for each, or keep them in a heap, which aligned blocks fragment without bound.
// So we let glibc map them, and stand between it and Paddle. The kernels' scratch memory comes this way too.
// Every block stays an ordinary one that anyone may free.
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace {

constexpr std::size_t kAlignment = 4096;  // Paddle's
constexpr std::size_t kSmallest = 256 << 10;
constexpr std::size_t kHuge = 4 << 20;    // from here, a block has room for large pages, which take far fewer faults
constexpr std::size_t kSlack = 16 << 20;  // how far blocks in use and idle blocks together may pass the peak in use
constexpr std::size_t kSlots = 1024;

bool is_aligned(void* memory) { return reinterpret_cast<std::uintptr_t>(memory) % kAlignment == 0; }

class BlockCache {
  public:
    void* take(std::size_t size) {
        const std::lock_guard<std::mutex> lock(mutex_);
        peak_ = std::max(peak_, used_ + size);
        const auto over_budget = [&] { return count_ && used_ + size + idle_ > peak_ + kSlack; };
        void* memory = nullptr;
        for (std::size_t slot = count_; slot-- && !memory;) {  // the newest may still be in the processor's cache
            if (size <= blocks_[slot].size && blocks_[slot].size <= size + size / 16) memory = remove(slot);
        }
        if (!memory && over_budget()) memory = resize(remove(nearest(size)), size);
        while (over_budget()) std::free(remove(0));
        if (!memory && !(memory = fresh(size))) return nullptr;
        used_ += malloc_usable_size(memory);
        return memory;
    }

    void give(void* memory, std::size_t size) {
        const std::lock_guard<std::mutex> lock(mutex_);
        const bool was_counted = size <= used_;  // it may be older than the cache
        used_ -= std::min(used_, size);
        if (!was_counted) return std::free(memory);
        if (count_ == kSlots) std::free(remove(0));
        blocks_[count_++] = {memory, size};
        idle_ += size;
    }

  private:
    struct Allocation {
        void* memory;
        std::size_t size;
    };

    std::size_t nearest(std::size_t size) const {
        const auto gap = [=](const Allocation& block) {
            return std::max(block.size, size) - std::min(block.size, size);
        };
        const auto closer = [&](const Allocation& a, const Allocation& b) { return gap(a) < gap(b); };
        return std::min_element(blocks_, blocks_ + count_, closer) - blocks_;
    }

    static void* fresh(std::size_t size) {
        void* memory = nullptr;
        if (posix_memalign(&memory, kAlignment, size)) return nullptr;
        // With the page of glibc's header: a mapping that advice has split in two cannot be resized.
        if (size >= kHuge) {
            madvise(static_cast<char*>(memory) - kAlignment, kAlignment + malloc_usable_size(memory), MADV_HUGEPAGE);
        }
        return memory;
    }

    // A mapped block keeps its pages and its alignment.
    static void* resize(void* memory, std::size_t size) {
        void* resized = std::realloc(memory, size);
        if (resized && is_aligned(resized)) return resized;
        std::free(resized ? resized : memory);
        return nullptr;
    }

    void* remove(std::size_t slot) {
        const Allocation block = blocks_[slot];
        std::copy(blocks_ + slot + 1, blocks_ + count_--, blocks_ + slot);
        idle_ -= block.size;
        return block.memory;
    }

    std::mutex mutex_;
    Allocation blocks_[kSlots] = {};  // idle, oldest first
    std::size_t count_ = 0, idle_ = 0, used_ = 0, peak_ = 0;
};

BlockCache cache;

int cached_memalign(void** memory, std::size_t alignment, std::size_t size) {
    if (alignment > kAlignment || size < kSmallest) return posix_memalign(memory, alignment, size);
    *memory = cache.take(size);
    return *memory ? 0 : ENOMEM;
}

void cached_free(void* memory) {
    const std::size_t size = is_aligned(memory) ? malloc_usable_size(memory) : 0;
    size < kSmallest ? std::free(memory) : cache.give(memory, size);
}

// Points one loaded library's calls of `name` at `replacement`. Returns whether it makes any.
bool redirect(const link_map& library, const char* name, void* replacement) {
    std::uintptr_t table[DT_NUM] = {};
    for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag < DT_NUM) table[entry->d_tag] = entry->d_un.d_ptr;
    }
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(table[DT_SYMTAB]);
    const auto* names = reinterpret_cast<const char*>(table[DT_STRTAB]);
    const auto* calls = reinterpret_cast<const ElfW(Rela)*>(table[DT_JMPREL]);
    for (std::size_t i = 0; i < table[DT_PLTRELSZ] / sizeof *calls; i++) {
        if (std::strcmp(names + symbols[ELF64_R_SYM(calls[i].r_info)].st_name, name) != 0) continue;
        const std::uintptr_t slot = library.l_addr + calls[i].r_offset, page = sysconf(_SC_PAGESIZE);
        if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0) return false;
        *reinterpret_cast<void**>(slot) = replacement;
        return true;
    }
    return false;
}

}  // namespace

// Sends the large blocks of a library, given by its dlopen handle, through the cache. Returns whether it could.
extern "C" __attribute__((visibility("default"))) int seqpar_cache_blocks_of(void* handle) {
    link_map* library = nullptr;
    if (dlinfo(handle, RTLD_DI_LINKMAP, &library) != 0) return 0;
    return redirect(*library, "free", reinterpret_cast<void*>(cached_free)) &&
           redirect(*library, "posix_memalign", reinterpret_cast<void*>(cached_memalign)) &&
           mallopt(M_MMAP_THRESHOLD, kSmallest) && mallopt(M_TRIM_THRESHOLD, kSlack);
}
