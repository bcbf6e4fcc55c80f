// The stand-in's GPU: streams that run on threads of their own, and the memory that they may touch.
// All of it is under one mutex, which a stream drops only to run a host function.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

// For each stream, how many of its operations are certain to have ended. It finds races without having to lose them.
using Clock = std::map<CUstream, uint64_t>;

struct Operation {
    std::string kind;  // a test can hold up each kind
    std::function<void()> run;
    Clock after;
};

struct CUstream_st {
    std::deque<Operation> queue;
    Clock clock;
    uint64_t ended = 0;
    bool engine = false, capturing = false, destroyed = false;
};

struct CUevent_st {
    Clock clock;
    bool engine = false, captured = false, destroyed = false;
};

struct Access {
    uint64_t begin, end;
    CUstream stream;
    uint64_t tick;
    bool write;
};

struct Region {
    enum Kind { ENGINE, ALLOCATED, PINNED } kind;
    uint64_t size;
    std::vector<Access> accesses;  // those that no host function has yet vouched for
};

struct Machine {
    std::mutex mutex;
    std::condition_variable_any changed;
    std::map<uint64_t, Region> regions;
    std::map<std::string, long> counts;                           // of calls by name, and of what is alive
    std::map<std::string, std::pair<long, CUresult>> injections;  // by call: how many succeed first; the error
    std::set<std::string> held;
    std::map<std::string, long> holds_to_come;  // by kind: how many more operations start before it is held
    std::string violations;
    Clock known;  // what the host has seen end
    CUresult context_error = CUDA_SUCCESS;
    int version = 13000, captures = 0;
    bool host_addresses_work = true;  // attribute 91
    CUstream legacy = nullptr;
    std::pair<CUstream, long> runs[2];  // for each direction, the stream that last had DMA, and how many bytes in a row

    CUresult violation(const std::string& rule) {
        violations += rule + "\n";
        return CUDA_ERROR_INVALID_VALUE;
    }

    static void merge(Clock& into, const Clock& from) {
        for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
    }

    bool ended(const Clock& clock) const {
        for (const auto& [stream, tick] : clock)
            if (stream->ended < tick) return false;
        return true;
    }

    // The region that holds all of a range, if one does.
    Region* find(uint64_t address, uint64_t size) {
        auto next = regions.upper_bound(address);
        if (next == regions.begin()) return nullptr;
        --next;
        return address + size <= next->first + next->second.size ? &next->second : nullptr;
    }

    // Notes that the operation which `stream` is about to be given touches a range of `region`.
    void touch(Region& region, CUstream stream, uint64_t address, uint64_t size, bool write) {
        merge(stream->clock, known);
        auto& accesses = region.accesses;
        std::erase_if(accesses, [&](const Access& access) { return known[access.stream] >= access.tick; });
        for (const Access& other : accesses)
            if (other.stream != stream && (write || other.write) && address < other.end &&
                other.begin < address + size && stream->clock[other.stream] < other.tick)
                violation("two streams touch the same bytes with no event between them");
        accesses.push_back({address, address + size, stream, stream->clock[stream] + 1, write});
    }

    // A copy engine stays with one stream for as long as that has work, so the engine's copies wait for a whole run.
    void extend_run(CUstream stream, bool to_host, long size) {
        auto& run = runs[to_host];
        run = {stream, size + (run.first == stream ? run.second : 0)};
        counts["longest run of DMA"] = std::max(counts["longest run of DMA"], run.second);
    }

    void enqueue(CUstream stream, std::string kind, std::function<void()> run) {
        stream->queue.push_back({std::move(kind), std::move(run), stream->clock});
        ++stream->clock[stream];
        changed.notify_all();
    }

    CUstream open(bool engine) {
        const CUstream stream = new CUstream_st{.engine = engine};
        std::thread([this, stream] { serve(stream); }).detach();
        return stream;
    }

    void serve(CUstream stream) {
        for (std::unique_lock lock(mutex);; ++stream->ended, stream->queue.pop_front(), changed.notify_all()) {
            changed.wait(lock, [&] {
                if (stream->queue.empty()) return stream->destroyed;
                return context_error || (!held.count(stream->queue[0].kind) && ended(stream->queue[0].after));
            });
            if (stream->queue.empty()) return;
            if (context_error) continue;  // host functions too are dropped
            const Operation operation = stream->queue[0];
            if (--holds_to_come[operation.kind] == 0) held.insert(operation.kind);
            if (operation.kind == "callback") merge(known, operation.after), lock.unlock();
            operation.run();
            if (!lock) lock.lock();
            ++counts["ran " + operation.kind];
        }
    }
};
