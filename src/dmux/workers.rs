//! Which workers are free.

#[derive(Clone, Copy, Default)]
struct Worker {
    is_taken: bool,
    /// It is in `Workers::free`.
    is_listed: bool,
}

/// Invariant: at most `size` deliveries start at a time. After a shrink, those of workers that are gone still count.
#[derive(Default)]
pub(super) struct Workers {
    all: Vec<Worker>,
    /// May list a worker that has since been taken through its own route.
    free: Vec<usize>,
    size: usize,
    taken: usize,
}

impl Workers {
    pub fn new(size: usize) -> Self {
        let mut workers = Self::default();
        workers.resize(size);
        workers
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn resize(&mut self, size: usize) {
        self.size = size;
        self.all.resize(size.max(self.all.len()), Worker::default());
        for worker in &mut self.all {
            worker.is_listed = true;
        }
        self.free = (0..size).rev().collect();
    }

    pub fn is_taken(&self, worker: usize) -> bool {
        self.all[worker].is_taken
    }

    pub fn is_free(&self, worker: usize) -> bool {
        self.taken < self.size && !self.is_taken(worker)
    }

    pub fn any_free(&mut self) -> Option<usize> {
        while let Some(worker) = self.free.pop_if(|worker| self.all[*worker].is_taken) {
            self.all[worker].is_listed = false;
        }
        self.free.last().copied().filter(|worker| self.is_free(*worker))
    }

    pub fn take(&mut self, worker: usize) {
        self.all[worker].is_taken = true;
        self.taken += 1;
    }

    pub fn release(&mut self, worker: usize) {
        self.all[worker].is_taken = false;
        self.taken -= 1;
        if worker < self.size && !std::mem::replace(&mut self.all[worker].is_listed, true) {
            self.free.push(worker);
        }
    }
}
