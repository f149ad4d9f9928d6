//! What the owner of a key sends to the next one. It travels as the payload of a request.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::codec::FrameError;
use crate::session_id::SessionId;

/// A key's state and sessions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyHandover {
    /// The sessions that will come to the next owner.
    pub followers: Vec<Follower>,
    /// The application's bytes.
    pub state: Bytes,
}

/// A session that is on its way to the new owner of its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Follower {
    /// The session.
    pub session: SessionId,
    /// What it will present if it has had every earlier push.
    pub ticket: u64,
    /// The pushes that have been made since it set out.
    pub pushes: Vec<Bytes>,
}

impl Follower {
    /// The bytes that it takes in a hand-over.
    pub fn size(&self) -> usize {
        28 + self.pushes.iter().map(|push| 4 + push.len()).sum::<usize>()
    }
}

impl KeyHandover {
    /// The most bytes that a hand-over has besides its state.
    pub const MAX_OVERHEAD: usize = 8 << 20;

    /// Its bytes. Followers that would take it past the limit are left out, and will be told to catch up.
    pub fn encode(self) -> Bytes {
        let mut dst = BytesMut::new();
        let mut room = Self::MAX_OVERHEAD - 4;
        let mut followers = self.followers;
        followers.retain(|it| room.checked_sub(it.size()).map(|left| room = left).is_some());
        dst.put_u32(followers.len() as u32);
        for Follower { session, ticket, pushes } in followers {
            dst.put_slice(&session.0);
            dst.put_u64(ticket);
            dst.put_u32(pushes.len() as u32);
            for push in pushes {
                dst.put_u32(push.len() as u32);
                dst.put(push);
            }
        }
        dst.put(self.state);
        dst.freeze()
    }

    /// Reads what [`Self::encode`] has written.
    pub fn decode(mut body: Bytes) -> Result<Self, FrameError> {
        let followers = get_list(&mut body, |body| {
            let session = SessionId(body.try_get_u128()?.to_be_bytes());
            Ok(Follower { session, ticket: body.try_get_u64()?, pushes: get_list(body, get_push)? })
        })?;
        Ok(Self { followers, state: body })
    }
}

fn get_list<T>(
    body: &mut Bytes,
    get: impl Fn(&mut Bytes) -> Result<T, FrameError>,
) -> Result<Vec<T>, FrameError> {
    (0..body.try_get_u32()?).map(|_| get(body)).collect()
}

fn get_push(body: &mut Bytes) -> Result<Bytes, FrameError> {
    let size = Some(body.try_get_u32()? as usize).filter(|size| *size <= body.len());
    size.map(|size| body.split_to(size)).ok_or(FrameError::Malformed("it ends within a push"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_pushes(pushes: [Vec<Bytes>; 2]) -> KeyHandover {
        let follower = |pushes| Follower { session: SessionId([7; 16]), ticket: 9, pushes };
        let followers = pushes.map(follower).into();
        KeyHandover { followers, state: Bytes::new() }
    }

    #[test]
    fn it_is_read_back_whole_and_no_part_of_it_is() {
        let handover = with_pushes([vec!["one".into(), "".into()], vec![]]);
        let bytes = handover.clone().encode();
        assert!((0..bytes.len()).all(|end| KeyHandover::decode(bytes.slice(..end)).is_err()));
        let handover = KeyHandover { state: "state".into(), ..handover };
        assert_eq!(KeyHandover::decode(handover.clone().encode()).unwrap(), handover);
    }

    #[test]
    fn a_follower_with_too_many_pushes_is_left_out() {
        let handover = with_pushes([vec![vec![0; 1 << 20].into(); 8], vec!["one".into()]]);
        let followers = KeyHandover::decode(handover.clone().encode()).unwrap().followers;
        assert_eq!(followers, handover.followers[1..]);
    }
}
