use super::*;
use crate::fetcher::subtask::assigner::Assigner;
use crate::record::{Holding, Subtask};
use crate::testing::for_seeds;

const HOUR: i64 = 3_600_000;
const STEADY: StoreHealth = StoreHealth::SinceOutage(Duration::from_secs(3600));

fn shard(number: usize, parents: &[usize]) -> Shard {
    let id = |number: usize| format!("shardId-{number:012}");
    parents.iter().fold(Shard::new("orders", &id(number)), |shard, parent| shard.with_parent(&id(*parent)))
}

/// A stream and a store, with subtasks that are only their rules.
#[derive(Default)]
struct World {
    shards: Vec<Shard>,
    store: JobState,
    time: i64,
    on_data_loss: OnDataLoss,
}

struct Member {
    rules: Ownership,
    reading: BTreeSet<ShardKey>,
    losses: Vec<Loss>,
}

impl World {
    fn now(&self) -> Now {
        Now { service: self.time, monotonic: Instant::now(), logical: LogicalTime::now() }
    }

    fn listing(&self) -> Arc<Listed> {
        Arc::new(Listed {
            is_retention_stale: false,
            is_disabled: false,
            stream: "orders".into(),
            arn: None,
            asked: LogicalTime::now(),
            time: self.time,
            created: None,
            retention: Some(Duration::from_hours(24)),
            keeps_keys_together: true,
            topology: Topology::new(self.shards.clone()),
        })
    }

    fn view(&self, store_health: StoreHealth) -> View {
        let mut state = self.store.clone();
        for entry in self.store.entries() {
            merge_into(&mut state.positions, entry);
        }
        View { state, asked: self.now(), store_health, destination: None }
    }

    fn start(&mut self, index: u32, parallelism: u32) -> Member {
        let subtask = Subtask::new(index, parallelism).unwrap();
        let shards = self.store.latest.get(&index).map_or_else(Vec::new, |last| last.shards.clone());
        let claim = Snapshot {
            assigner: "hash".into(),
            interval_ms: 1000,
            stopped: false,
            shards,
            ..Snapshot::empty(subtask, self.time)
        };
        self.store.latest.insert(index, Arc::new(claim.clone()));
        let policy = Policy {
            assigner: Arc::new(Assigner::Hash),
            lineage: Lineage::ParentsFirst,
            on_data_loss: self.on_data_loss,
            goal: Goal::default(),
        };
        let listings = [self.listing()];
        let starts = vec![StreamStart::oldest("orders", 0, None)];
        let view = self.view(StoreHealth::SinceStart(Duration::ZERO));
        let rules = Ownership::new(policy, claim, &listings, starts, view).unwrap();
        let mut member = Member { rules, reading: BTreeSet::new(), losses: Vec::new() };
        member.review(self);
        member
    }

    /// Whether the member's next write would find it replaced.
    fn is_fenced(&self, member: &Member) -> bool {
        let me = &member.rules.peers.me;
        self.store.latest[&me.subtask.index].writer != me.writer
    }

    fn save(&mut self, member: &mut Member) {
        let unread = member.rules.unread().map(|unread| unread.checkpoint);
        let owned = member.reading.iter().map(|key| member.rules.checkpoint(key)).chain(unread);
        let entry = |checkpoint| ShardEntry { checkpoint, owned: Some(Holding::new(Activity::ended(), None)) };
        let (snapshot, _) = member.rules.snapshot(owned.map(entry).collect(), self.time);
        self.store.latest.insert(snapshot.subtask.index, Arc::new(snapshot));
    }

    fn refresh(&mut self, member: &mut Member, store_health: StoreHealth) {
        for seen in member.rules.peers_to_fence() {
            let last = self.store.latest.get_mut(&seen.subtask.index).unwrap();
            if Arc::ptr_eq(last, &seen) {
                *last = Arc::new(Snapshot { writer: "fence".into(), stopped: true, ..(*seen).clone() });
            }
        }
        member.rules.take_listing(self.listing(), LogicalTime::now()).unwrap();
        member.rules.take_view(self.view(store_health));
        member.review(self);
    }

    fn end(&self, member: &mut Member, key: &ShardKey) {
        assert!(member.reading.remove(key));
        let actions = member.rules.take_stored_ends(&[Checkpoint::ended(key, Some(self.time))], self.now());
        member.carry_out(actions);
    }
}

impl Member {
    fn review(&mut self, world: &World) {
        let actions = self.rules.review(world.now());
        self.carry_out(actions);
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Open(opening) => assert!(self.reading.insert(opening.shard.key)),
                Action::Report(loss) => self.losses.push(loss),
                Action::Vanished(_) | Action::Relist { .. } | Action::Log(_) => {}
            }
        }
    }
}

#[test]
fn two_subtasks_read_one_shard_only_while_one_of_them_is_fenced() {
    let mut takeovers = 0;
    for_seeds(500, |random| {
        let mut world = World { shards: (0..6).map(|number| shard(number, &[])).collect(), ..World::default() };
        let mut members = Vec::<Member>::new();
        for _ in 0..40 {
            let chosen = random.usize(..members.len().max(1));
            match (random.u8(..6), members.get_mut(chosen)) {
                (0, _) | (_, None) => {
                    let parallelism = random.u32(1..5);
                    members.push(world.start(random.u32(..parallelism), parallelism));
                }
                (1, _) => world.time += random.i64(0..20_000),
                (2, Some(member)) if world.is_fenced(member) => {
                    members.swap_remove(chosen);
                }
                (2, Some(member)) => world.save(member),
                (_, Some(member)) => {
                    takeovers += member.rules.peers_to_fence().len();
                    world.refresh(member, STEADY);
                }
            }
            let readers = members.iter().filter(|member| !world.is_fenced(member));
            let read: Vec<_> = readers.flat_map(|member| &member.reading).collect();
            assert_eq!(read.len(), read.iter().collect::<BTreeSet<_>>().len());
        }
    });
    assert!(takeovers > 100, "only {takeovers} fences were tried");
}

#[test]
fn nobody_is_fenced_until_the_store_has_worked_for_a_while() {
    let mut world = World { shards: vec![shard(0, &[]), shard(1, &[])], ..World::default() };
    let _earlier = world.start(1, 2);
    let mut later = world.start(0, 1);
    world.time += HOUR;
    let brief = Duration::from_secs(1);
    for store_health in [StoreHealth::Failing, StoreHealth::SinceStart(brief), StoreHealth::SinceOutage(3 * brief)] {
        world.refresh(&mut later, store_health);
        assert!(later.rules.peers_to_fence().is_empty() && later.reading.len() == 1);
    }
    world.refresh(&mut later, STEADY);
    assert_eq!((later.rules.view_need(), later.reading.len()), (Some(ViewNeed::Fence), 1));
    world.refresh(&mut later, STEADY);
    assert_eq!(later.reading.len(), 2);
}

#[test]
fn every_shard_is_opened_and_none_before_its_ancestors_have_ended() {
    for_seeds(200, |random| {
        let mut world = World::default();
        for number in 0..20 {
            let parents: Vec<_> = (0..random.usize(..3).min(number)).map(|_| random.usize(..number)).collect();
            world.shards.push(shard(number, &parents));
        }
        random.shuffle(&mut world.shards);
        let parallelism = random.u32(1..4);
        let mut members: Vec<_> = (0..parallelism).map(|index| world.start(index, parallelism)).collect();
        let mut ended = BTreeSet::new();
        for _ in 0..2000 {
            let member = &mut members[random.usize(..parallelism as usize)];
            match random.choice(member.reading.clone()) {
                Some(key) => {
                    world.end(member, &key);
                    ended.insert(key);
                    world.save(member);
                }
                // A subtask loads the store only when its rules ask for that.
                None if member.rules.view_need().is_some() => world.refresh(member, STEADY),
                None => {}
            }
            for shard in world.shards.iter().filter(|shard| member.reading.contains(&shard.key)) {
                assert!(shard.parent_keys().all(|parent| ended.contains(&parent)));
            }
        }
        assert_eq!(ended.len(), 20);
    });
}

#[test]
fn a_lineage_of_any_depth_is_walked_without_recursion() {
    const DEPTH: usize = 30_000;
    let line = (1..DEPTH).map(|number| shard(number, &[number - 1]));
    let mut world = World { shards: line.chain([shard(0, &[])]).collect(), ..World::default() };
    let mut member = world.start(0, 1);
    assert_eq!(member.rules.unread_progress(|_| Some(7), |_| false), Progress::At(7));
    for number in 0..DEPTH {
        world.end(&mut member, &shard(number, &[]).key);
    }
    world.save(&mut member);
    world.shards.push(shard(DEPTH, &[DEPTH - 1]));
    assert_eq!(world.start(0, 1).reading, [shard(DEPTH, &[]).key].into());
}

#[test]
fn a_shard_that_vanishes_unended_is_a_loss_once_a_listing_and_a_view_agree() {
    for on_data_loss in [OnDataLoss::Fail, OnDataLoss::Continue] {
        let mut world = World { shards: vec![shard(0, &[]), shard(1, &[0])], on_data_loss, ..World::default() };
        let mut first = world.start(0, 1);
        world.save(&mut first);
        world.shards.remove(0);
        let mut second = world.start(0, 1);
        assert!(second.losses.is_empty() && second.reading.is_empty());
        world.refresh(&mut second, STEADY);
        assert_eq!(second.losses, [Loss::vanished(&shard(0, &[]).key)]);
        world.save(&mut second);

        // Under `Fail` the next start must find the loss again.
        let goes_on = on_data_loss == OnDataLoss::Continue;
        assert_eq!(second.reading.len(), usize::from(goes_on));
        let mut third = world.start(0, 1);
        world.refresh(&mut third, STEADY);
        assert_eq!(third.losses.is_empty(), goes_on);
    }
}

#[test]
fn a_child_waits_for_a_parent_that_is_read_here_whoever_else_has_ended_it() {
    let mut world = World { shards: vec![shard(0, &[])], ..World::default() };
    let mut successor = world.start(0, 1);
    let parent = shard(0, &[]).key;
    let notice = crate::state::EndNotice { generation: 0, shards: vec![Checkpoint::ended(&parent, None)] };
    world.store.notices.insert(crate::state::NoticeId { index: 0, number: 1 }, Arc::new(notice));
    world.shards.push(shard(1, &[0]));
    world.refresh(&mut successor, STEADY);
    assert_eq!(successor.reading, [parent.clone()].into());
    world.end(&mut successor, &parent);
    assert_eq!(successor.reading, [shard(1, &[]).key].into());
}
