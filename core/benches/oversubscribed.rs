//! Throughput with 64 threads on two cores, as a share of that with two threads.
//!
//! A spin lock whose holder has been preempted can bring this near zero. The benchmark fails below
//! a quarter, which leaves room for a noisy machine.

#[path = "../tests/threads/idle_driver.rs"]
mod idle_driver;

use std::process::ExitCode;
use std::sync::Barrier;
use std::time::Instant;

use idle_driver::{IdleDriver, stream};
use millpond_core::{Allocator, Config};

const FLOOR: f64 = 0.25;
const PAIRS: usize = 1 << 21;

/// Confines this thread, and those that it starts, to two of the cores that it may use.
fn keep_to_two_cores() {
    // SAFETY: the set is plain data, and each call is given its true size.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&cores), &mut cores);
        let allowed = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &cores));
        allowed
            .skip(2)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|core| libc::CPU_CLR(core, &mut cores));
        libc::sched_setaffinity(0, size_of_val(&cores), &cores);
    }
}

/// Millions of pairs a second. With `hand_over`, each block is freed on the next thread's stream.
fn throughput(threads: usize, streams: usize, hand_over: bool) -> f64 {
    let allocator = Allocator::new(IdleDriver, &Config::new()).unwrap();
    let ready = Barrier::new(threads);
    let start = Instant::now();
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let (allocator, ready) = (&allocator, &ready);
            let [own, next] = [0, usize::from(hand_over)].map(|n| stream((thread + n) % streams));
            scope.spawn(move || {
                ready.wait();
                for pair in 0..PAIRS / threads {
                    let block = allocator.allocate(256 << (pair % 8), own).unwrap();
                    // SAFETY: no stream has work.
                    unsafe { allocator.free(block, next) }.unwrap();
                }
            });
        }
    });
    PAIRS as f64 / start.elapsed().as_secs_f64() / 1e6
}

fn main() -> ExitCode {
    keep_to_two_cores();
    println!("{:<20} {:>12} {:>12} {:>6}", "million pairs/s", "2 threads", "64 threads", "ratio");
    let mut collapsed = false;
    for (name, shared, hand_over) in
        [("a stream each", false, false), ("one stream", true, false), ("hand-over", false, true)]
    {
        let [few, many] = [2, 64].map(|threads| {
            let mut runs =
                [(); 3].map(|()| throughput(threads, if shared { 1 } else { threads }, hand_over));
            runs.sort_by(f64::total_cmp);
            runs[1]
        });
        println!("{name:<20} {few:>12.1} {many:>12.1} {:>6.2}", many / few);
        collapsed |= many / few < FLOOR;
    }
    if collapsed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
