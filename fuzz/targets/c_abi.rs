//! Call sequences through the C ABI, with NULL, bad pointers and absurd sizes among the arguments.
//!
//! Each call must give a fitting status and a message, never an internal error. Data that goes up
//! must come down intact, the simulator must see no hazard, and all memory must come back.

#![no_main]

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

use millpond::millpond_status::*;
use millpond::*;
use millpond_core::sim::Simulator;

const OPTIONS: [&str; 8] = [
    "limit=16MiB",
    "backing=expandable",
    "memory=pinned",
    "policy=async",
    "policy=direct",
    "keep=1MiB",
    "wait=off",
    "capacity=64",
];
const SIZES: [usize; 12] = [
    0,
    1,
    255,
    1000,
    4096,
    70_000,
    1 << 20,
    3 << 20,
    9 << 20,
    1 << 50,
    usize::MAX - 255,
    usize::MAX,
];
const DATA_BYTES: usize = 5000;

fn pick<T: Copy>(byte: u8, choices: &[T]) -> T {
    choices[usize::from(byte) % choices.len()]
}

/// Whether the call succeeded. It may fail only as listed, and then with a message.
#[track_caller]
fn check(status: millpond_status, allowed: &[millpond_status]) -> bool {
    // SAFETY: the library always returns a C string.
    let message = unsafe { CStr::from_ptr(millpond_last_error()) };
    assert!(allowed.contains(&status), "{status:?}: {message:?}");
    assert!(status == MILLPOND_OK || !message.is_empty());
    status == MILLPOND_OK
}

const FINE: &[millpond_status] = &[MILLPOND_OK];
const ROOM: &[millpond_status] = &[MILLPOND_OK, MILLPOND_OUT_OF_MEMORY, MILLPOND_CAPACITY_EXCEEDED];
const INVALID: &[millpond_status] = &[MILLPOND_INVALID_ARGUMENT];

struct Block {
    pointer: *mut c_void,
    bytes: usize,
    origin: millpond_stream,
    /// The stream of its last use, and the byte that its front is filled with.
    stream: millpond_stream,
    fill: Option<u8>,
}

struct Caller {
    allocator: *mut millpond_allocator,
    streams: [millpond_stream; 4],
    blocks: Vec<Block>,
}

impl Caller {
    unsafe fn step(&mut self, [code, x, y, z]: [u8; 4]) {
        let (allocator, stream, bytes) = (self.allocator, pick(x, &self.streams), pick(y, &SIZES));
        let index = usize::from(y).checked_rem(self.blocks.len());
        // SAFETY: every pointer is valid or NULL, or is one that the library promises to refuse.
        unsafe {
            match (code % 16, index) {
                (0..4, _) if self.blocks.len() < 24 => self.allocate(bytes, stream, z),
                (4..7, Some(index)) => self.free(index, stream, z),
                (7 | 8, Some(index)) => self.transfer(index, stream, z),
                (9, Some(index)) => {
                    check(
                        millpond_declare_use(allocator, self.blocks[index].pointer, stream),
                        ROOM,
                    );
                }
                (10, _) => {
                    let act =
                        pick(z, &[millpond_sim_hold, millpond_sim_run, millpond_sim_synchronize]);
                    check(act(stream), FINE);
                }
                (11, _) => _ = check(millpond_trim(allocator, bytes), FINE),
                (12, _) if z & 1 == 0 => _ = check(millpond_reserve(allocator, bytes), ROOM),
                (12, _) => {
                    _ = check(
                        millpond_set_keep(allocator, bytes as u64),
                        &[MILLPOND_OK, MILLPOND_INVALID_ARGUMENT],
                    )
                }
                (13, _) => self.inspect(z),
                (14, _) => {
                    check(millpond_retain(allocator), FINE);
                    check(millpond_destroy(allocator), FINE);
                }
                _ => self.blunder(index, stream, z),
            }
        }
    }

    unsafe fn allocate(&mut self, bytes: usize, stream: millpond_stream, style: u8) {
        let alignment = pick(style, &[0, 0, 0, 1, 3, 256, 4096, 2 << 20, 1 << 63]);
        let mut pointer = null_mut();
        // SAFETY: the handles are live.
        let status =
            unsafe { millpond_allocate(self.allocator, bytes, alignment, stream, &mut pointer) };
        if !check(status, if alignment == 3 { INVALID } else { ROOM }) || bytes == 0 {
            return assert!(pointer.is_null());
        }
        assert!(
            !pointer.is_null() && pointer as usize % alignment.max(256) == 0 && bytes < 1 << 50
        );
        self.blocks.push(Block { pointer, bytes, origin: stream, stream, fill: None });
    }

    fn move_to(&mut self, index: usize, stream: millpond_stream) {
        let last = std::mem::replace(&mut self.blocks[index].stream, stream);
        check(millpond_sim_wait(stream, last), FINE);
    }

    unsafe fn free(&mut self, index: usize, stream: millpond_stream, style: u8) {
        let Block { pointer, origin, .. } = self.blocks[index];
        self.move_to(index, if style % 4 == 1 { origin } else { stream });
        // SAFETY: the stream comes after the block's uses.
        let status = unsafe {
            match style % 4 {
                0 => millpond_free(self.allocator, pointer, stream),
                1 => millpond_free_on_origin(self.allocator, pointer),
                2 => millpond_free_sync(self.allocator, pointer),
                _ => {
                    check(millpond_sim_synchronize(stream), FINE);
                    millpond_free_finished(self.allocator, pointer)
                }
            }
        };
        if check(status, &[MILLPOND_OK, MILLPOND_CAPACITY_EXCEEDED]) {
            self.blocks.swap_remove(index);
        }
    }

    /// Checks what the block was last filled with, and fills it anew.
    unsafe fn transfer(&mut self, index: usize, stream: millpond_stream, fill: u8) {
        self.move_to(index, stream);
        let block = &mut self.blocks[index];
        let mut data = vec![!block.fill.unwrap_or(0); block.bytes.min(DATA_BYTES)];
        let (host, bytes) = (data.as_mut_ptr().cast(), data.len());
        // SAFETY: both ranges hold that many bytes.
        unsafe {
            if let Some(old) = block.fill
                && check(
                    millpond_download(self.allocator, host, block.pointer, bytes, stream),
                    ROOM,
                )
            {
                assert!(data.iter().all(|&byte| byte == old), "the block's data changed");
            }
            host.cast::<u8>().write_bytes(fill, bytes);
            let status = millpond_upload_to(self.allocator, block.pointer, host, bytes, stream);
            block.fill = check(status, ROOM).then_some(fill);
        }
    }

    unsafe fn inspect(&self, fields: u8) {
        // Exactly as long as the caller says, so that the sanitizer sees any write beyond it.
        let mut stats = vec![u64::MAX; usize::from(fields % 32) + 11];
        let mut json = null_mut();
        // SAFETY: the outputs have the sizes that are given.
        unsafe {
            let size = size_of_val(stats.as_slice());
            check(millpond_get_stats(self.allocator, stats.as_mut_ptr().cast(), size), FINE);
            check(millpond_snapshot(self.allocator, &mut json), FINE);
            assert!(CStr::from_ptr(json).to_bytes().ends_with(b"}"));
            millpond_string_free(json);
        }
        let &[reserved, live, _, cached, waiting, graphs, _, _, _, _, blocks, ..] = &*stats else {
            unreachable!("there are at least eleven fields");
        };
        assert_eq!(
            (reserved, blocks),
            (live + cached + waiting + graphs, self.blocks.len() as u64)
        );
    }

    unsafe fn blunder(&self, index: Option<usize>, stream: millpond_stream, which: u8) {
        let allocator = self.allocator;
        let inside = index.map(|index| &self.blocks[index]).filter(|block| block.bytes > 1);
        let stray = inside.map_or(which as usize + 8, |block| block.pointer as usize + 1) as *mut _;
        // SAFETY: the library promises to refuse each of these.
        unsafe {
            match which % 8 {
                0 => check(millpond_allocate(null_mut(), 1, 0, stream, &mut null_mut()), INVALID),
                1 => check(millpond_allocate(allocator, 1, 0, stream, null_mut()), INVALID),
                2 => check(millpond_free(allocator, null_mut(), stream), FINE),
                3 => check(millpond_get_stats(allocator, null_mut(), 8), INVALID),
                4 => {
                    check(millpond_upload_to(allocator, null_mut(), null_mut(), 8, stream), INVALID)
                }
                5 => check(
                    millpond_declare_use(allocator, stray, stream),
                    &[MILLPOND_INVALID_POINTER],
                ),
                _ => check(millpond_free(allocator, stray, stream), &[MILLPOND_INVALID_POINTER]),
            };
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choices, steps)) = input.split_first() else { return };
    let chosen = (0..8).filter(|bit| choices >> bit & 1 == 1).map(|bit| OPTIONS[bit]);
    let options = CString::new(chosen.chain(["driver=sim"]).collect::<Vec<_>>().join(",")).unwrap();
    let per_thread = 2 as millpond_stream;
    let mut caller = Caller {
        allocator: null_mut(),
        streams: [null_mut(), per_thread, per_thread, per_thread],
        blocks: Vec::new(),
    };
    let sim = Simulator::shared();
    let before = sim.outstanding();

    // SAFETY: each handle is used between its creation and its destruction.
    unsafe {
        let refusals = [MILLPOND_OK, MILLPOND_INVALID_OPTION, MILLPOND_INVALID_ARGUMENT];
        if !check(millpond_create(options.as_ptr(), &mut caller.allocator), &refusals) {
            return assert!(caller.allocator.is_null());
        }
        check(millpond_sim_stream_create(0, 0, &mut caller.streams[2]), FINE);
        check(
            millpond_sim_stream_create(0, MILLPOND_SIM_NON_BLOCKING, &mut caller.streams[3]),
            FINE,
        );
        steps.as_chunks().0.iter().for_each(|&step| caller.step(step));

        for index in (0..caller.blocks.len()).rev() {
            caller.free(index, null_mut(), 3);
        }
        check(millpond_destroy(caller.allocator), FINE);
        caller.streams[2..]
            .iter()
            .for_each(|&stream| _ = check(millpond_sim_stream_destroy(stream), FINE));
    }
    sim.release_all();
    sim.synchronize();
    sim.assert_clean();
    let after = sim.outstanding();
    assert_eq!((after.device_bytes, after.pages), (before.device_bytes, before.pages));
});
