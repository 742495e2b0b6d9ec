//! Which member should run which index. Every member works the same plan out of the same heartbeats, and does its own part.
//!
//! 1. An index that nobody runs goes to the member that it was offered to, or else to the one with the fewest.
//! 2. A member that wants its share gets indexes from those with the most, until none has two more than it.
//! 3. While nothing else moves, one member hands indexes to another if that lowers the higher of their loads by a fifth.
//!
//! A plan only says who *tries*. Members that disagree for a moment are parted by the claim in the store.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::fetcher::RECORD_WEIGHT;
use crate::state::{Held, Membership, Offer, Presence};

/// A move must save at least one part in so many of the giver's load.
const GAIN_DIVISOR: u64 = 5;
/// Below a few records a second, differences are chance.
const SMALLEST_GAIN: u64 = 5 * RECORD_WEIGHT;

/// What one member has once all moves in progress are done.
#[derive(Debug)]
struct Share<'a> {
    member: &'a Presence,
    /// The indexes that it runs and has not offered, lightest first.
    kept: Vec<&'a Held>,
    incoming: usize,
}

impl Share<'_> {
    fn count(&self) -> usize {
        self.kept.len() + self.incoming
    }

    fn can_take(&self, index: u32) -> bool {
        !self.member.finished.contains(&index)
    }

    fn load(&self) -> u64 {
        self.kept.iter().filter_map(|held| held.load).fold(0, u64::saturating_add)
    }
}

#[derive(Debug)]
pub(crate) struct Plan<'a> {
    /// Of the running members, in the order of their ids.
    lots: Vec<Share<'a>>,
    /// The indexes that nobody runs, each with the member that should take it.
    pub vacancies: BTreeMap<u32, Option<&'a str>>,
    is_at_rest: bool,
}

impl<'a> Plan<'a> {
    /// `members` are the live ones of one layout. Only `open` indexes still need somebody.
    pub fn new(members: &[&'a Presence], open: impl Iterator<Item = u32>) -> Self {
        let running = members.iter().filter(|member| member.membership == Membership::Running);
        let mut lots: Vec<_> = running.map(|member| share_of(member)).collect();
        lots.sort_by_key(|share| &share.member.id);
        let held: BTreeSet<_> = members.iter().flat_map(|member| &member.subtasks).map(|held| held.index).collect();
        let kept: BTreeSet<_> = lots.iter().flat_map(|share| &share.kept).map(|held| held.index).collect();

        let mut heirs = BTreeMap::new();
        for offer in members.iter().flat_map(|member| &member.offers).filter(|offer| !kept.contains(&offer.index)) {
            if let Some(share) = lots.iter_mut().find(|share| share.member.id == offer.to) {
                share.incoming += 1;
                heirs.insert(offer.index, share.member.id.as_str());
            }
        }
        let mut vacancies = BTreeMap::new();
        for index in open.filter(|index| !held.contains(index)) {
            let successor = heirs.get(&index).copied().or_else(|| {
                let fewest = lots.iter_mut().filter(|share| share.can_take(index)).min_by_key(|share| share.count())?;
                fewest.incoming += 1;
                Some(fewest.member.id.as_str())
            });
            vacancies.insert(index, successor);
        }
        let is_settled = |member: &&Presence| {
            member.membership == Membership::Running
                && member.offers.is_empty()
                && member.subtasks.iter().all(|held| held.load.is_some())
        };
        Self { is_at_rest: vacancies.is_empty() && members.iter().all(is_settled), lots, vacancies }
    }

    /// Whether `member` should go on asking for its share. One that has nothing always does.
    ///
    /// While indexes are on the move, the counts may yet change. So it stops only once the fleet is at rest.
    pub fn still_wants_share(&self, member: &Presence) -> bool {
        // If it asked for ever for what it cannot take, its share would undo each move for load.
        let has_only_finished = |share: &Share| {
            !share.kept.is_empty() && share.kept.iter().all(|held| member.finished.contains(&held.index))
        };
        let most = self.lots.iter().filter(|share| !has_only_finished(share)).map(Share::count).max().unwrap_or(0);
        member.subtasks.is_empty() || (member.wants_share && (!self.is_at_rest || most >= member.subtasks.len() + 2))
    }

    /// The indexes that `giver` should hand over now.
    pub fn offers_of(mut self, giver: &str) -> Vec<Offer> {
        let shares = self.deal_shares();
        // A member that has yet to see the fleet at rest would undo a move for load by taking its share.
        let is_share_open = self.lots.iter().any(|share| share.member.wants_share && !share.kept.is_empty());
        let moves = if shares.is_empty() && self.is_at_rest && !is_share_open { self.move_for_load() } else { shares };
        moves.into_iter().filter(|step| step.from == giver).map(|step| step.offer).collect()
    }

    fn deal_shares(&mut self) -> Vec<Move<'a>> {
        std::iter::from_fn(|| self.deal_one()).collect()
    }

    fn deal_one(&mut self) -> Option<Move<'a>> {
        let mut takers: Vec<_> = (0..self.lots.len()).filter(|at| self.lots[*at].member.wants_share).collect();
        takers.sort_by_key(|at| self.lots[*at].count());
        takers.into_iter().find_map(|taker| self.deal_to(taker))
    }

    fn deal_to(&mut self, taker: usize) -> Option<Move<'a>> {
        let lots = &mut self.lots;
        let on_offer = |giver: usize| -> Vec<u32> {
            lots[giver].kept.iter().map(|held| held.index).filter(|index| lots[taker].can_take(*index)).collect()
        };
        let givers = (0..lots.len()).filter(|at| lots[*at].count() >= lots[taker].count() + 2);
        let giver = givers.filter(|at| !on_offer(*at).is_empty()).max_by_key(|at| lots[*at].count())?;
        // The middle one, so that neither is left with all the heavy indexes.
        let indexes = on_offer(giver);
        let index = indexes[indexes.len() / 2];
        lots[giver].kept.retain(|held| held.index != index);
        lots[taker].incoming += 1;
        let offer = Offer { index, to: lots[taker].member.id.clone(), is_for_load: false };
        Some(Move { from: &lots[giver].member.id, offer })
    }

    fn move_for_load(&mut self) -> Vec<Move<'a>> {
        self.lots.sort_by_key(|share| Reverse(share.load()));
        let mut pairs = self.lots.iter().flat_map(|giver| self.lots.iter().rev().map(move |taker| (giver, taker)));
        pairs.find_map(|(giver, taker)| relieve(giver, taker)).unwrap_or_default()
    }
}

struct Move<'a> {
    from: &'a str,
    offer: Offer,
}

fn share_of(member: &Presence) -> Share<'_> {
    let is_offered = |held: &Held| member.offers.iter().any(|offer| offer.index == held.index);
    let mut kept: Vec<_> = member.subtasks.iter().filter(|held| !is_offered(held)).collect();
    kept.sort_by_key(|held| held.load);
    Share { member, kept, incoming: 0 }
}

/// The fewest of `giver`'s indexes whose move to `taker` is a clear gain, if there are such.
fn relieve<'a>(giver: &Share<'a>, taker: &Share<'_>) -> Option<Vec<Move<'a>>> {
    let before = giver.load();
    let target = before.checked_sub((before / GAIN_DIVISOR).max(SMALLEST_GAIN))?;
    let room = target.checked_sub(taker.load())?;
    let mut moved = 0;
    let mut moves = Vec::new();
    let may_move = |held: &Held| taker.can_take(held.index) && held.came_from.as_ref() != Some(&taker.member.id);
    for held in giver.kept.iter().rev().filter(|held| may_move(held)) {
        let load = held.load?;
        if load <= room - moved {
            moved += load;
            let offer = Offer { index: held.index, to: taker.member.id.clone(), is_for_load: true };
            moves.push(Move { from: &giver.member.id, offer });
            if before - moved <= target {
                return Some(moves);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    fn member(id: usize) -> Presence {
        Presence { id: format!("m{id}"), membership: Membership::Running, wants_share: true, ..Presence::default() }
    }

    /// Every member does its part of the plan until nothing moves. Gives the indexes that were moved for load.
    fn settle(members: &mut [Presence], loads: &[u64]) -> Vec<u32> {
        let mut moved_for_load = Vec::new();
        for _ in 0..200 {
            let before = members.to_vec();
            let plan = || Plan::new(&before.iter().collect::<Vec<_>>(), 0..loads.len() as u32);
            for member in members.iter_mut() {
                member.wants_share = plan().still_wants_share(member);
                member.offers = plan().offers_of(&member.id);
                moved_for_load.extend(member.offers.iter().filter(|offer| offer.is_for_load).map(|offer| offer.index));
                member.subtasks.retain(|held| member.offers.iter().all(|offer| offer.index != held.index));
                for (index, _) in plan().vacancies.into_iter().filter(|(_, successor)| *successor == Some(&member.id)) {
                    member.subtasks.push(Held { index, load: Some(loads[index as usize]), came_from: None });
                }
            }
            if members == before {
                let mut held: Vec<_> =
                    members.iter().flat_map(|member| &member.subtasks).map(|held| held.index).collect();
                held.sort_unstable();
                assert!(held.into_iter().eq(0..loads.len() as u32));
                return moved_for_load;
            }
        }
        panic!("indexes move for ever: {members:?}");
    }

    #[test]
    fn under_even_load_every_newcomer_gets_its_share_and_nothing_moves_for_load() {
        for_seeds(200, |random| {
            let loads: Vec<_> = (0..random.usize(1..30)).map(|_| random.u64(98_000..102_000)).collect();
            let mut members = Vec::new();
            for round in 0..4 {
                members.extend((0..random.usize(1..4)).map(|id| member(round * 10 + id)));
                assert_eq!(settle(&mut members, &loads), [0; 0]);
                assert!(members.iter().all(|member| member.subtasks.len() >= loads.len() / members.len()));
            }
        });
    }

    #[test]
    fn any_load_comes_to_rest_with_no_clear_gain_left() {
        for_seeds(200, |random| {
            let loads: Vec<_> = (0..random.usize(2..24)).map(|_| 10_000 << random.u32(..7)).collect();
            let mut members: Vec<_> = (0..random.usize(2..6)).map(member).collect();
            settle(&mut members, &loads);
            let totals = || members.iter().map(|member| share_of(member).load());
            let heaviest_index = *loads.iter().max().unwrap();
            assert!(totals().max().unwrap() * 3 <= (totals().min().unwrap() + heaviest_index) * 5, "{members:?}");
        });
    }

    #[test]
    fn no_member_is_given_an_index_that_has_reached_its_goal() {
        for_seeds(200, |random| {
            let loads: Vec<_> = (0..random.usize(2..12)).map(|_| 10_000 << random.u32(..7)).collect();
            let mut members = vec![member(0)];
            for id in 1..random.usize(2..5) {
                let finished = (0..loads.len() as u32).filter(|_| random.bool()).collect();
                members.push(Presence { finished, ..member(id) });
                settle(&mut members, &loads);
                for member in &members {
                    assert!(member.subtasks.iter().all(|held| !member.finished.contains(&held.index)));
                }
            }
        });
    }

    #[test]
    fn an_index_does_not_go_back_to_where_it_came_from() {
        let hot =
            |index, came_from: Option<&str>| Held { index, load: Some(90_000), came_from: came_from.map(Into::into) };
        let cold = Presence { wants_share: false, subtasks: vec![Held { load: Some(0), ..hot(2, None) }], ..member(1) };
        for (origins, expected) in [([None, Some("m1")], vec![0]), ([Some("m1"); 2], vec![])] {
            let busy =
                Presence { wants_share: false, subtasks: vec![hot(0, origins[0]), hot(1, origins[1])], ..member(0) };
            let offers = Plan::new(&[&busy, &cold], 0..3).offers_of("m0");
            assert_eq!(offers.iter().map(|offer| offer.index).collect::<Vec<_>>(), expected);
        }
    }
}
