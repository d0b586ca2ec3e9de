-- Every change to the table of nodes. All times are this server's, in milliseconds.
local nodes, meta, nothing = unpack(KEYS)
local op, id, epoch, argument = unpack(ARGV)
local now = math.floor(microseconds() / 1000)
local stored = redis.call('HGET', nodes, id)
local node = stored and cjson.decode(stored)
local same = node and node.epoch == epoch
local gap = node and now - node.seen or 0
local room = full(nothing) and 'full' or 'room'
evenIfFull()

if op == 'join' then
  node = {epoch = digits(math.max(now, epoch + 1, node and node.epoch + 1 or 0)), seen = digits(now), news = argument}
elseif op == 'beat' and node and tonumber(node.epoch) > tonumber(epoch) then
  return {'replaced'}
elseif not same or op == 'beat' and node.lost then
  return {'lost'}
elseif op == 'beat' then
  node.seen, node.news = digits(now), argument
elseif op == 'condemn' then
  if now - node.seen < tonumber(argument) then
    return {'alive'}
  end
  node.lost = true
elseif op == 'settle' then
  node.settled = true
elseif op == 'forget' then
  redis.call('HDEL', nodes, id)
  return {'ok'}
end
redis.call('HSET', nodes, id, cjson.encode(node))
return {'ok', node.epoch, digits(now), digits(gap), redis.call('HGET', meta, 'revision') or '', room, unpack(redis.call('HGETALL', nodes))}
